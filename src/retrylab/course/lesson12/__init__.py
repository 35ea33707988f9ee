"""Lesson 12: fitting a context into a token budget, and verifying a handoff note."""
