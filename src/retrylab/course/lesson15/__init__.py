"""Lesson 15: a LangGraph graph that charges the approved amount exactly once."""

from retrylab.course.kit.frameworks import require_frameworks

__all__ = ["require_frameworks"]
