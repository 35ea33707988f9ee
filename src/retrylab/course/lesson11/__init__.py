"""Lesson 11: a durable refund workflow that awaits approval across short-lived workers."""
