"""A world's databases: real SQLite and PostgreSQL, where every statement is a step."""
