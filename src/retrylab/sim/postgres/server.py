"""The administrative connection to the real server, which creates and drops databases."""

from __future__ import annotations

import re
import threading
from contextlib import suppress

import psycopg
from psycopg import errors, pq

from retrylab.sim.patches.thread_state import suspend_patches
from retrylab.sim.postgres import timers
from retrylab.sim.postgres.upstream import CONNECT_TIMEOUT_SECONDS, Endpoint
from retrylab.sim.sql import scratch

DISABLE_TIMERS_SQL = (
    "SELECT set_config(name, '0', false) FROM pg_settings "
    f"WHERE name IN {tuple(name for name in timers.NAMES if name != timers.DEADLOCK)}"
)
# A search holds a connection whose application name is the prefix of its databases' names. The
# server closes that connection however the process ends.
_FIND_ORPHANS_SQL = f"""
    SELECT datname FROM pg_database
    WHERE datname ~ '^{scratch.OWNER_PATTERN}_[0-9]+(_template)?$' AND pg_has_role(datdba, 'USAGE')
    AND substring(datname FROM '^{scratch.OWNER_PATTERN}') NOT IN
        (SELECT application_name FROM pg_stat_activity WHERE application_name IS NOT NULL)
"""


def convert_to_libpq_url(url: str) -> str:
    """Return `url` without the driver name of an SQLAlchemy scheme."""
    return re.sub(r"^\w+(\+\w+)?", "postgresql", url)


class PostgresServer:
    def __init__(self, url: str) -> None:
        """Connect to `url`, and drop the scratch databases of terminated processes."""
        self._url, self._owner_name = url, scratch.get_owner_name()
        self._lock = threading.Lock()
        self._connection = self._open_connection()
        self.endpoint = Endpoint.copy_settings(self._connection)
        self.is_superuser = self._connection.parameter_status(b"is_superuser") == b"on"
        self.role_names = self.fetch_column("SELECT rolname FROM pg_roles")
        self._drop_orphans()

    @suspend_patches()
    def _open_connection(self) -> pq.abc.PGconn:
        options = psycopg.conninfo.conninfo_to_dict(convert_to_libpq_url(self._url))
        options.setdefault("connect_timeout", CONNECT_TIMEOUT_SECONDS)
        options["application_name"] = self._owner_name
        connection = pq.PGconn.connect(psycopg.conninfo.make_conninfo("", **options).encode())
        if connection.status != pq.ConnStatus.OK:
            raise psycopg.OperationalError(connection.get_error_message())
        connection.exec_(f"SET client_min_messages = error; {DISABLE_TIMERS_SQL}".encode())
        return connection

    def fetch_column(self, sql: str) -> list[str]:
        """Execute `sql` outside the scratch database, and return its first column."""
        with suspend_patches(), self._lock:
            result = self._connection.exec_(sql.encode())
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise errors.error_from_result(result)
        return [bytes(result.get_value(row, 0) or b"").decode() for row in range(result.ntuples)]

    def copy_database(self, template_name: str, name: str) -> None:
        self.drop_database(name)
        self.fetch_column(f"CREATE DATABASE {name} TEMPLATE {template_name}")

    def drop_database(self, name: str) -> None:
        sql = f"DROP DATABASE IF EXISTS {name} WITH (FORCE)"
        try:
            self.fetch_column(sql)
        except psycopg.Error:
            if self._connection.status == pq.ConnStatus.OK:
                raise
            self._connection = self._open_connection()
            self.fetch_column(sql)

    def cancel_statement(self, pid: int) -> None:
        self.fetch_column(f"SELECT pg_cancel_backend({pid})")

    def _drop_orphans(self) -> None:
        for name in self.fetch_column(_FIND_ORPHANS_SQL):
            with suppress(psycopg.Error):  # Another role may be connected to it.
                self.drop_database(name)

    def close(self) -> None:
        # A process that was killed just before this search may have been connected at its start.
        with suppress(psycopg.Error):
            self._drop_orphans()
        self._connection.finish()
