"""Tests of the operating-system interfaces that are simulated in a child process."""

import socket
import sys
import textwrap
from pathlib import Path

import pytest
from starlette.responses import Response

import retrylab
from retrylab import live

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="The interfaces are POSIX's.")

PROGRAM_TEMPLATE = """
import os, select, signal, socket, threading, time

def call_later(seconds, function, *args):
    threading.Timer(seconds, function, args).start()

def run_body():
{body}

def main():
    start_time = time.monotonic()
    return run_body(), round(time.monotonic() - start_time)
"""


@pytest.fixture
def scenario_factory(project_writer):
    """Provide a function that returns a scenario whose job runs the statements in `body`.

    The scenario returns the result of `body` and its duration in seconds.
    """

    def create_scenario(body):
        indented_body = textwrap.indent(textwrap.dedent(body), "    ")
        project_writer({"program.py": PROGRAM_TEMPLATE.format(body=indented_body)})

        async def run_job(world):
            return await world.spawn("job", "program:main")

        return run_job

    return create_scenario


# Each program has a wait that ends after 2 s, and then returns True.
WAITING_PROGRAMS = {
    "pipe": """
        reader, writer = os.pipe()
        call_later(2, os.write, writer, b"x")
        return os.read(reader, 1) == b"x"
        """,
    "multiprocessing queue": """
        import multiprocessing
        items = multiprocessing.get_context("fork").Queue()
        call_later(2, items.put, 7)
        return items.get() == 7
        """,
    "multiprocessing event": """
        import multiprocessing
        event = multiprocessing.get_context("fork").Event()
        call_later(1, event.set)
        return not event.wait(0.5) and event.wait(9) and not time.sleep(1)
        """,
    "file lock": """
        import fcntl
        with open("lock", "w") as holder, open("lock") as waiter:
            fcntl.flock(holder, fcntl.LOCK_EX)
            call_later(2, fcntl.flock, holder, fcntl.LOCK_UN)
            return fcntl.flock(waiter, fcntl.LOCK_EX) is None
        """,
    "half-closed socket pair": """
        first, second = socket.socketpair()
        call_later(2, first.shutdown, socket.SHUT_WR)
        return second.recv(1) == b""
        """,
    "socketserver": """
        import socketserver
        with socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler) as server:
            call_later(1.9, server.shutdown)
            return server.serve_forever() is None
        """,
    "wakeup pipe": """
        reader, writer = os.pipe()
        signal.set_wakeup_fd(writer)
        signal.signal(signal.SIGALRM, lambda *args: None)
        signal.alarm(2)
        return select.select([reader], [], [], 9)[0] == [reader]
        """,
    "pause": """
        received = []
        signal.signal(signal.SIGUSR1, lambda number, frame: received.append(number))
        call_later(2, signal.pthread_kill, threading.get_ident(), signal.SIGUSR1)
        signal.pause()
        return received == [signal.SIGUSR1]
        """,
    "sigwait": """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        signal.alarm(2)
        return signal.sigwait([signal.SIGALRM]) == signal.SIGALRM
        """,
    "signal mask": """
        received = []
        signal.signal(signal.SIGALRM, lambda number, frame: received.append(number))
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        signal.alarm(1)
        time.sleep(2)
        received.append("unblock")
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        return received == ["unblock", signal.SIGALRM]
        """,
    "interrupt_main": """
        import _thread
        signal.signal(signal.SIGINT, signal.default_int_handler)
        call_later(2, _thread.interrupt_main)
        try:
            time.sleep(9)
        except KeyboardInterrupt:
            return True
        """,
}


@pytest.mark.parametrize("name", WAITING_PROGRAMS)
def test_wait_ends_in_virtual_time(name, scenario_factory):
    run = retrylab.run(scenario_factory(WAITING_PROGRAMS[name]))
    assert run.value == (True, 2), run.message


def test_library_can_read_the_output_of_a_subprocess(scenario_factory):
    scenario = scenario_factory("import platform; return platform.processor() is not None")
    assert retrylab.run(scenario).value == (True, 0)


def test_shared_memory_is_not_shared_between_schedules(scenario_factory):
    scenario = scenario_factory("""
        import mmap, multiprocessing
        memory = mmap.mmap(-1, 1)
        lock = multiprocessing.get_context("fork").Lock()
        time.sleep(1)
        memory[0] += 1
        assert lock.acquire(block=False) and memory[0] == 1
        """)
    result = retrylab.explore(scenario, 1, faults=["crash"])
    assert result.ok, result.message


@pytest.mark.parametrize("run_scenario", [retrylab.run, live.run])
def test_datagram_socket_connects_but_cannot_send(run_scenario, scenario_factory):
    scenario = scenario_factory("""
        sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        sock.connect(("127.0.0.1", 9))
        print("own address:", sock.getsockname()[0], flush=True)
        sock.send(b"x")
        """)
    run = run_scenario(scenario)
    assert "own address: 127.0.0.1" in run.output
    assert run.status == "no verdict" and "datagram socket" in run.message


def test_step_without_user_frames_has_no_location(scenario_factory):
    run = retrylab.run(scenario_factory("pass"), "crash at job return")
    assert [event.where for event in run.trace if event.kind == "crash"] == [None]


def test_step_name_masks_the_process_id(scenario_factory):
    scenario = scenario_factory("""
        time.sleep(1)
        with socket.create_connection(("redis", 6379)) as connection:
            key = f"worker:{os.getpid()}"
            connection.sendall(f"*2\\r\\n$4\\r\\nINCR\\r\\n${len(key)}\\r\\n{key}\\r\\n".encode())
            connection.recv(9)
        assert os.getpgid(os.getpid()) == os.getpgid(0)
        """)

    async def reject_restart(world):
        await scenario(world)
        assert world.now < 2

    result = retrylab.explore(reject_restart, 1, faults=["crash"])
    assert str(result.counterexample.pinned) == "crash at job redis INCR worker:* #1"


def test_process_id_exists_only_until_a_crash(scenario_factory):
    scenario = scenario_factory("""
        import pathlib
        pid_file = pathlib.Path("job.pid")
        if not pid_file.exists():
            pid_file.write_text(str(os.getpid()))
        try:
            os.kill(int(pid_file.read_text()), 0)
        except ProcessLookupError:
            return "stale"
        time.sleep(1)
        """)
    assert retrylab.run(scenario, "crash at job return").value == ("stale", 0)


@pytest.mark.parametrize("run_scenario", [retrylab.run, live.run])
@pytest.mark.parametrize("family", [socket.AF_INET, getattr(socket, "AF_UNIX", None)])
def test_sendmsg_cannot_send_datagram(run_scenario, family, scenario_factory):
    with socket.socket(family, socket.SOCK_DGRAM) as receiver:
        receiver.bind(("127.0.0.1", 0) if family == socket.AF_INET else "receiver.sock")
        scenario = scenario_factory(f"""
            sock = socket.socket({family.value}, socket.SOCK_DGRAM)
            sock.sendmsg([b"x"], [], 0, {receiver.getsockname()!r})
            """)
        run = run_scenario(scenario)
        with pytest.raises(BlockingIOError):
            receiver.recv(1, socket.MSG_DONTWAIT)
    assert run.status == "no verdict" and "datagram socket" in run.message


@pytest.mark.parametrize("run_scenario", [retrylab.run, live.run])
def test_request_sent_with_sendfile_is_a_step(run_scenario, scenario_factory):
    Path("request").write_bytes(b"GET /rates HTTP/1.1\r\nHost: bank\r\n\r\n")
    run_job = scenario_factory("""
        sock = socket.create_connection(("bank", 80), timeout=5)
        sock.sendfile(open("request", "rb"))
        return sock.recv(12)
        """)

    async def call_bank(world):
        world.serve("bank", lambda process: Response())
        return await run_job(world)

    run = run_scenario(call_bank)
    assert run.value == (b"HTTP/1.1 200", 0)
    assert "job call bank GET /rates #1" in map(str, run.steps)


def test_later_write_does_not_deliver_refused_request(scenario_factory):
    run_job = scenario_factory("""
        sock = socket.create_connection(("bank", 80))
        sock.sendall(b"POST /charges HTTP/1.1\\r\\nHost: bank\\r\\nContent-Length: 1\\r\\n\\r\\n")
        time.sleep(1)
        sock.sendall(b"x")
        time.sleep(1)
        """)

    async def call_bank(world):
        world.serve("bank", lambda process: Response())
        await run_job(world)

    run = retrylab.run(call_bank, "refuse at bank POST /charges")
    assert [event.error for event in run.trace if event.kind == "request"] == [
        "ConnectionRefusedError"
    ]
