"""Lesson 17: an end-to-end agent with three tool types, crash recovery and an approval step."""
