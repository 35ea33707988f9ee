"""Lesson 13: guards that validate tool calls and stop a model's loops."""
