"""Install the simulated operating system, and run a program on it."""

from __future__ import annotations

import asyncio
import gc
import os
import subprocess
import sys
import tempfile
import time
import traceback
from typing import Any

from retrylab.child import guards, http_clients, job, origins, resolver, server, sqlite, tls
from retrylab.child.backend import ChildBackend
from retrylab.child.patching import apply_patches, route_calls
from retrylab.child.virtual import (
    asyncio_state,
    clock,
    file_steps,
    files,
    identity,
    kernel_objects,
    monitor,
    polling,
    process_ids,
    psycopg,
    signals,
    sockets,
    threads,
)
from retrylab.child.virtual.endpoints import endpoints
from retrylab.child.virtual.lock_step import install_link, link, termination
from retrylab.child.virtual.preloading import ImportRecorder
from retrylab.child.virtual.scheduler import scheduler
from retrylab.child.virtual.snapshots import inputs
from retrylab.core.patching.attributes import Function
from retrylab.core.patching.imports import patch_on_import
from retrylab.core.processes.import_string import ImportString
from retrylab.core.processes.launcher import open_parent_channel
from retrylab.core.processes.messages import Program
from retrylab.core.processes.serialization import install_module_locations

_YOUNG_GENERATION_THRESHOLD = 50_000
"""Allocations that trigger a collection. Its timing depends on the snapshot, so it must be rare."""


def _wait_for_subprocess(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call `original` with real-time waits, for a subprocess that a library starts."""
    with scheduler.use_real_waits():
        return original(*args, **kwargs)


def _install_simulated_system() -> None:
    gc.set_threshold(_YOUNG_GENERATION_THRESHOLD)
    install_link()
    origins.track_task_creators()
    asyncio_state.track_event_loops()
    threads.install_threads()
    clock.install_clock()
    identity.install_identity()
    process_ids.install_process_ids()
    signals.install_signals()
    sockets.install_sockets()
    polling.install_polling()
    kernel_objects.install_kernel_object_waits()
    resolver.install_resolver()
    tls.install_plain_text_tls()
    http_clients.install_http_announcements(link)
    guards.install_client_guards(termination)
    guards.install_process_guards(termination)
    sqlite.install_sqlite_driver(link)
    apply_patches(
        route_calls(subprocess.Popen, "_get_handles", _wait_for_subprocess),
        route_calls(subprocess.Popen, "_execute_child", _wait_for_subprocess),
        route_calls(subprocess.Popen, "communicate", _wait_for_subprocess),
        route_calls(subprocess.Popen, "wait", _wait_for_subprocess),
        patch_on_import("psycopg", psycopg.create_psycopg_patches),
    )
    if hasattr(os, "fork"):
        initial_count = len(os.listdir("/dev/fd"))
        inputs.count_open_files = lambda: (
            len(os.listdir("/dev/fd")) - initial_count - len(endpoints)
        )
    inputs.after_start.append(monitor.start_monitor)


def _enter_environment(program: Program) -> None:
    os.environ.clear()
    os.environ.update(program.environment)
    if hasattr(time, "tzset"):
        time.tzset()
    os.chdir(program.working_directory)
    sys.path.clear()
    install_module_locations(program.module_search_path, program.module_locations)
    # tempfile finds its directory by writing a file with a random name, which would end snapshots.
    tempfile.tempdir = program.temporary_directory
    files.install_file_tracking()
    file_steps.install_file_steps()


def _run_server(code: ImportString, backend: ChildBackend) -> None:
    runner = asyncio.Runner()
    app = server.load_server_app(code, backend, runner)
    import_recorder = ImportRecorder()

    def report_listening() -> None:
        import_recorder.start_recording()
        link.notify_parent("mark_listening")

    runner.run(server.serve_app(app, backend, sockets.open_server_socket(), report_listening))


def _run_program(program: Program) -> None:
    backend, code = ChildBackend(link), ImportString(program.import_string)

    backend.record_thread_errors()
    _enter_environment(program)
    if program.is_server:
        _run_server(code, backend)
    else:
        job.run_job(code, backend)


def run_simulated_process() -> None:
    inputs.channel = open_parent_channel()
    try:
        _install_simulated_system()
        inputs.receive_inputs()
        _run_program(inputs.read_input("program"))
    except SystemExit as exit_error:
        link.call_parent("handle_exit", exit_error.code)
    except BaseException:
        link.abort_process("unsupported", f"A child process failed: {traceback.format_exc()}")
    else:
        link.call_parent("handle_exit", 0)
