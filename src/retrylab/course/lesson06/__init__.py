"""Lesson 06: handling a crash between an effect and its idempotency record."""
