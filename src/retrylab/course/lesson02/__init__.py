"""Lesson 02: stateless and stateful tools."""
