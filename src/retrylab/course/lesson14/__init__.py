"""Lesson 14: charging once through the real MCP SDK, with and without sessions."""

from retrylab.course.kit.frameworks import require_frameworks

__all__ = ["require_frameworks"]
