"""Lesson 10: workers on a stream, and an agent that resumes from its log."""
