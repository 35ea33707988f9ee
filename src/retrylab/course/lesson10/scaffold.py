"""The fake idempotent provider of refunds and emails that the lesson 10 notebooks import."""

from retrylab.course.kit.providers import act, open_provider
from retrylab.course.kit.waits import DAY

__all__ = ["DAY", "act", "open_provider"]
