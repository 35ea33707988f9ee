"""Parsing of Redis commands and SQL statements into steps and trace events."""
