"""A process that starts Redis, and kills every process of a run when its stdin closes.

The operating system closes that pipe whenever the parent exits, so cleanup occurs even if no
`finally` block runs. Paused processes are also killed. The module is run by path to minimize
imports.
"""

from __future__ import annotations

import re
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from retrylab.core.processes.process_tree import kill_tree

HOST = "127.0.0.1"
UNSUPPORTED_FILE = "unsupported"
"""The file that receives the name of a required feature that fakeredis does not implement."""


def _start_real_redis(program: str, directory: str) -> tuple[subprocess.Popen[str], str]:
    """Start the redis-server executable `program` in `directory`.

    Return its subprocess and a status line with its port and version.
    """
    output = ""
    # Redis cannot choose a free port, and another program may bind the probed port first.
    for _ in range(5):
        with socket.create_server((HOST, 0)) as probe:
            port = probe.getsockname()[1]
        options = ["--bind", HOST, "--port", str(port), "--save", "", "--appendonly", "no"]
        server = subprocess.Popen(
            [program, *options],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        output = ""
        for line in server.stdout or ():
            output += line
            if "ready to accept connections" in line.lower():
                version = re.search(r"version=([\d.]+)", output)
                return server, f"{port} redis-server {version[1] if version else ''}"
        server.wait()
    raise OSError(f"{program} failed to start. Output: {' '.join(output.splitlines()[-2:])}")


def _start_fake_redis(directory: str) -> str:
    """Start fakeredis on a thread, and return a status line of its port and name."""
    from retrylab.live.fake_redis import start_server

    path = Path(directory, UNSUPPORTED_FILE)
    port = start_server(HOST, lambda feature: path.write_text(feature, encoding="utf-8"))
    return f"{port} fakeredis's TCP server"


def main(directory: str, program: str) -> None:
    """Start Redis, print its status line, and read process IDs to kill until stdin closes.

    `program` is the path of redis-server, or empty for fakeredis. Port 0 reports a failure.
    """
    server, processes = None, []
    try:
        try:
            if program:
                server, status_line = _start_real_redis(program, directory)
            else:
                status_line = _start_fake_redis(directory)
        except OSError as error:
            status_line = f"0 {error}"
        with suppress(OSError):
            print(status_line, flush=True)
        for line in sys.stdin:
            with suppress(psutil.Error):
                processes.append(psutil.Process(int(line)))
    finally:
        kill_tree(*processes)
        if server:
            kill_tree(psutil.Process(server.pid))
            server.wait()
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
