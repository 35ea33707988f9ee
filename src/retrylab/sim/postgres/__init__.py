"""PostgreSQL: a wire-protocol proxy for a scratch database on a real server.

The server responds in real time, while virtual time is paused. The run continues without a
statement's result only if the statement waits for another session's lock, or in `pg_sleep`.
"""
