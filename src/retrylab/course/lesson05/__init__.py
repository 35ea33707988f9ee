"""Lesson 05: handling idempotency keys on the server."""
