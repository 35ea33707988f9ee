"""Lesson 07: retrying a call to a stateful tool.

The database schema and rows for lesson 07 and `transfer_in_transaction`.
"""

BANK = """
CREATE TABLE accounts (name TEXT PRIMARY KEY, cents INTEGER CHECK (cents >= 0));
CREATE TABLE transfers (id TEXT PRIMARY KEY);
INSERT INTO accounts VALUES ('ada', 1000), ('grace', 100), ('ada''s savings', 0);
"""
