"""A temporary PostgreSQL server on the loopback interface."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def postgres_url(require_dependency):
    require_dependency(module="psycopg")
    import psycopg

    # Debian does not put the server's executables on PATH.
    debian_initdb_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb_program = str(debian_initdb_paths[-1]) if debian_initdb_paths else "initdb"
    bin_directory = Path(require_dependency(program=initdb_program)).resolve().parent
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as data_directory:
        options = {
            "cwd": data_directory,
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
        }
        if os.name == "posix" and os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            options["user"] = "nobody"
            shutil.chown(data_directory, "nobody")
        initdb_arguments = ["-D", "data", "-U", "lab", "-A", "trust", "-E", "UTF8", "-N"]
        subprocess.run(
            [bin_directory / "initdb", *initdb_arguments, "--no-locale"], check=True, **options
        )
        server_arguments = ["-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        server = subprocess.Popen([bin_directory / "postgres", *server_arguments], **options)
        url = f"postgresql://lab@127.0.0.1:{port}/postgres"
        try:
            deadline = time.monotonic() + 60
            while server.poll() is None and time.monotonic() < deadline:
                try:
                    psycopg.connect(url).close()
                    break
                except psycopg.OperationalError:
                    time.sleep(0.05)
            else:
                pytest.fail(f"PostgreSQL did not start on port {port}")
            yield url
        finally:
            server.send_signal(signal.SIGQUIT)
            server.wait()
