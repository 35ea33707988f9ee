"""Jobs that add a row to the database at `DATABASE_URL`, one for each driver.

Each retries once after a database error.
"""

import asyncio
import os
from contextlib import closing, suppress

INSERT_SQL = "INSERT INTO ledger (cents) VALUES (5)"


def get_sqlite_path():
    return os.environ["DATABASE_URL"].removeprefix("sqlite:///")


async def insert_with_sqlite3(process):
    import sqlite3

    for _ in range(2):
        with suppress(sqlite3.Error), closing(sqlite3.connect(get_sqlite_path())) as connection:
            connection.execute(INSERT_SQL)
            return connection.commit()


async def insert_with_aiosqlite(process):
    import aiosqlite

    for _ in range(2):
        with suppress(aiosqlite.Error):
            async with aiosqlite.connect(get_sqlite_path()) as connection:
                await connection.execute(INSERT_SQL)
                return await connection.commit()


async def insert_with_psycopg(process):
    import psycopg

    for _ in range(2):
        with suppress(psycopg.Error), psycopg.connect(os.environ["DATABASE_URL"]) as connection:
            connection.execute(INSERT_SQL)
            return connection.commit()


async def insert_with_async_psycopg(process):
    import psycopg

    for _ in range(2):
        with suppress(psycopg.Error):
            async with await psycopg.AsyncConnection.connect(os.environ["DATABASE_URL"]) as client:
                await client.execute(INSERT_SQL)
                return await client.commit()


async def insert_with_asyncpg(process):
    import asyncpg

    for _ in range(2):
        connection = await asyncpg.connect(os.environ["DATABASE_URL"])
        with suppress(asyncpg.PostgresConnectionError):
            await connection.execute(INSERT_SQL)
            return await connection.close()


async def hold_exclusive_lock(process):
    import sqlite3

    with closing(sqlite3.connect(get_sqlite_path())) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        connection.execute(INSERT_SQL)
        await process.effect("locked")
        await asyncio.sleep(0.3)
        connection.commit()
