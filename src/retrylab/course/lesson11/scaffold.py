"""Exports the fake provider of lesson 11's notebooks, which performs each action once per key."""

from retrylab.course.kit.providers import act, open_provider
from retrylab.course.kit.waits import DAY

__all__ = ["DAY", "act", "open_provider"]
