"""Lesson 09: storing session state and cached setup results outside the process."""
