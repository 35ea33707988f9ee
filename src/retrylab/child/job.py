"""Execution of a job in a child process, from its import to the interpreter's exit sequence."""

from __future__ import annotations

import asyncio
import atexit
import inspect
import threading
from collections.abc import Callable
from typing import Any

from retrylab.child import loading
from retrylab.child.backend import ChildBackend
from retrylab.core.processes.import_string import ImportString
from retrylab.core.processes.process import Main, Process, report_error
from retrylab.core.processes.serialization import pack_error, pack_fields


async def _await_call(function: Callable[..., Any], *args: Any) -> Any:
    return await function(*args)


def _call_imported_main(code: ImportString, backend: ChildBackend) -> Any:
    """Call the function that `code` names, and return its result, or None after `sys.exit(0)`."""
    try:
        target = loading.import_target(code, backend.link)
        args = [Process(backend)] if loading.has_process_parameter(code, target) else []
        result = loading.bind_arguments(code, target)(*args)
        return asyncio.run(_await_call(lambda: result)) if inspect.isawaitable(result) else result
    except SystemExit as exit_error:
        if exit_error.code:
            raise RuntimeError(f"{code.text} exited with {exit_error.code!r}.") from exit_error
        return None


def _run_exit_sequence() -> None:
    """Shut down the thread pools, join the threads, and call the `atexit` callbacks."""
    for callback in reversed(vars(threading)["_threading_atexits"]):
        callback()
    while threads := [thread for thread in threading.enumerate()[1:] if not thread.daemon]:
        threads[0].join()
    atexit._run_exitfuncs()


def run_job(code: ImportString | Main, backend: ChildBackend) -> None:
    """Run the job `code`, and report its outcome through `backend`.

    This function returns only if a fault interrupted the job, which must then be restarted.
    """
    try:
        if isinstance(code, ImportString):
            result = _call_imported_main(code, backend)
        else:
            result = asyncio.run(_await_call(code, Process(backend)))
    except BaseException as error:
        report_error(error, backend)
        backend.link.call_parent("set_exception", pack_error(error))
        _run_exit_sequence()
    else:
        _run_exit_sequence()
        backend.link.call_parent("set_result", pack_fields({"result": result}))
