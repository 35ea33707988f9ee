"""Lesson 08: selecting a retry policy from a tool's declaration."""
