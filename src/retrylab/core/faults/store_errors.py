"""Recognizes the exceptions that store clients raise for a closed connection."""

from __future__ import annotations

# Matched by name, so that no driver has to be imported.
_CONNECTION_ERROR_NAMES = {
    "ConnectionError",  # Python and redis-py
    "WatchError",  # redis-py, if the connection closes during WATCH
    "OperationalError",  # DB-API drivers
    "InterfaceError",  # DB-API drivers and asyncpg, on a connection that is already closed
    "PostgresConnectionError",  # asyncpg
}


def is_connection_error(error: BaseException) -> bool:
    """Return whether `error` is a connection error, or was raised because of one.

    Return False for a failed assertion. For an exception group, return True only if the result is
    True for every member.
    """
    return _search_exception_chain(error, set())


def _search_exception_chain(error: BaseException, visited_ids: set[int]) -> bool:
    """Implement `is_connection_error`, and stop at an exception in `visited_ids`.

    The chain can have a cycle: a member that is raised out of its group has the group as context.
    """
    current: BaseException | None = error
    while current is not None and id(current) not in visited_ids:
        visited_ids.add(id(current))
        if isinstance(current, AssertionError):
            return False
        if isinstance(current, BaseExceptionGroup):
            return all(
                _search_exception_chain(member, visited_ids.copy()) for member in current.exceptions
            )
        if any(base.__name__ in _CONNECTION_ERROR_NAMES for base in type(current).__mro__):
            return True
        current = current.__cause__ or current.__context__
    return False
