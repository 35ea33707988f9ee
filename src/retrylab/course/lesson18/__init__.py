"""Lesson 18: writing an order, its idempotency key and its message in one SQL transaction."""
