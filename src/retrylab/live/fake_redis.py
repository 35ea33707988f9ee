"""Serve the simulator's fakeredis on a loopback port, for machines without redis-server."""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress

from fakeredis import FakeServer

from retrylab.sim.patches.fakeredis import WireSocket


def start_server(host: str, on_unsupported: Callable[[str], object]) -> int:
    """Start a fakeredis TCP server on `host` in a daemon thread, and return its port.

    `on_unsupported` is called with the name of a missing feature when a command needs it.
    """
    listener = socket.create_server((host, 0))
    store = FakeServer(version=(8, 0))

    async def handle_client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Defer each reply, so that `on_unsupported` is called before the reply can end the run.
        loop = asyncio.get_running_loop()
        connection = WireSocket(store, lambda reply, encoded: loop.call_soon(writer.write, encoded))
        with closing(writer), suppress(EOFError, OSError, ValueError):
            while True:
                connection.execute_commands(await _read_command(reader))
                if connection.unsupported_feature:
                    on_unsupported(connection.unsupported_feature)
        connection.close_socket()

    async def serve_clients() -> None:
        server = await asyncio.start_server(handle_client, sock=listener, backlog=socket.SOMAXCONN)
        await server.serve_forever()

    threading.Thread(target=asyncio.run, args=[serve_clients()], daemon=True).start()
    return int(listener.getsockname()[1])


async def _read_command(reader: asyncio.StreamReader) -> bytes:
    """Read one command, a RESP array of bulk strings, from `reader`."""
    array_header = await reader.readuntil(b"\r\n")
    parts = [array_header]
    for _ in range(int(array_header[1:])):
        string_header = await reader.readuntil(b"\r\n")
        parts += [string_header, await reader.readexactly(int(string_header[1:]) + 2)]
    return b"".join(parts)
