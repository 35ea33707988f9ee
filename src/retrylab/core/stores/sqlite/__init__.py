"""The driver side of SQLite, which runs in the process that opens the connection.

It is synchronous, and communicates with the run only through a `Link`. `sim/sql/sqlite_service.py`
defines the methods that it calls.
"""
