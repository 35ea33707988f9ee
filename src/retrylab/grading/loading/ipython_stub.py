"""A stub of the IPython shell, in which cells execute while an answer is loaded."""

from __future__ import annotations

import asyncio
import io
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from inspect import CO_COROUTINE
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from retrylab.core.execution.debug_info import ANSWER_MARKER
from retrylab.grading.loading.skipped_calls import (
    EXPERIMENT_FUNCTIONS,
    SKIPPED_GLOBAL,
    SkippedResult,
)
from retrylab.grading.loading.source_locations import register_cell_sources
from retrylab.grading.loading.statements import Outline
from retrylab.grading.submissions.notebook import read_document

__all__ = ["ShellStub"]

_ABSENT = object()
_asyncio_run = asyncio.run


class ShellStub:
    """A new `__main__` module, and the `get_ipython()` object that handles its magics."""

    def __init__(self, file: Path | None) -> None:
        # Dataclasses and pydantic look a class's module up in sys.modules.
        module = sys.modules["__main__"] = ModuleType("__main__")
        self.user_ns = vars(module)
        self.user_ns |= {
            ANSWER_MARKER: True,
            SKIPPED_GLOBAL: SkippedResult(),
            "get_ipython": lambda: self,
        }
        self.user_ns |= {
            "input": _reject_keyboard_input,
            "breakpoint": _reject_keyboard_input,
            "display": print,
        }
        self.user_ns |= {"exit": sys.exit, "quit": sys.exit}
        if file:
            self.user_ns["__file__"] = str(file)
        self.experiment_handler: Callable[..., Any] = SkippedResult()
        """Called instead of `check`, `run` and `explore`, with the function's name first."""
        self._is_loading = False

    def execute_code(self, code: CodeType) -> None:
        result = eval(code, self.user_ns)
        if code.co_flags & CO_COROUTINE:
            _run_coroutine_in_thread(result)

    @contextmanager
    def patch_for_loading(self) -> Iterator[None]:
        """Discard output, skip sleeps and redirect experiments to `experiment_handler`."""
        package = sys.modules["retrylab"]

        def build_patch(module: ModuleType, name: str, stub: Any) -> tuple[ModuleType, str, Any]:
            original = getattr(module, name)

            # `from time import sleep` keeps the wrapper after loading, so it checks on every call.
            def call_stub_or_original(*args: Any, **kwargs: Any) -> Any:
                function = stub if self._is_loading else original
                return function(*args, **kwargs)

            return module, name, call_stub_or_original

        def build_experiment_stub(name: str) -> Callable[..., Any]:
            return lambda *args, **kwargs: self.experiment_handler(name, *args, **kwargs)

        patches = [
            build_patch(time, "sleep", lambda seconds: None),
            build_patch(
                asyncio, "sleep", lambda delay, result=None: asyncio.tasks.sleep(0, result)
            ),
            build_patch(asyncio, "run", lambda main, **options: _run_coroutine_in_thread(main)),
            build_patch(os, "_exit", sys.exit),
            *((sys, name, _MutedStream(name)) for name in ("stdout", "stderr")),
            *((package, name, build_experiment_stub(name)) for name in EXPERIMENT_FUNCTIONS),
            *((package, name, SkippedResult()) for name in ("views", "live")),
        ]
        with self._apply_patches(patches, is_loading=True) as self._originals:
            yield

    @contextmanager
    def suspend_patches(self) -> Iterator[None]:
        """Temporarily restore the original values that `patch_for_loading` replaced."""
        with self._apply_patches(self._originals, is_loading=False):
            yield

    @contextmanager
    def _apply_patches(
        self, patches: list[tuple[ModuleType, str, Any]], is_loading: bool
    ) -> Iterator[list[tuple[ModuleType, str, Any]]]:
        def set_attributes(values: list[tuple[ModuleType, str, Any]]) -> None:
            for module, name, value in values:
                vars(module)[name] = value
                if value is _ABSENT:
                    del vars(module)[name]

        originals = [(module, name, vars(module).get(name, _ABSENT)) for module, name, _ in patches]
        set_attributes(patches)
        self._is_loading = is_loading
        try:
            yield originals
        finally:
            self._is_loading = not is_loading
            set_attributes(originals)

    # Only the magics that can affect a later cell are implemented. The others do nothing.

    def __getattr__(self, name: str) -> SkippedResult:
        return SkippedResult()

    def run_cell_magic(self, name: str, line: str, body: str) -> None:
        if name in ("writefile", "file"):
            options, (file, *_) = self._parse_arguments(line)
            Path(file).parent.mkdir(parents=True, exist_ok=True)
            appends = options & {"-a", "--append"}
            with open(file, "a" if appends else "w", encoding="utf-8") as stream:
                stream.write(body)

    def run_line_magic(self, name: str, line: str) -> None:
        if name == "cd":
            os.chdir(self._parse_arguments(line)[1][0])
        elif name in ("env", "set_env"):
            if assignment := re.fullmatch(
                r"(\w+)\s*[= ]\s*(.*)", self._expand_variables(line).strip()
            ):
                os.environ[assignment[1]] = assignment[2]
        elif name == "run":
            options, (file, *_) = self._parse_arguments(line)
            self._run_file(Path(file if os.path.isfile(file) else f"{file}.py"), "-i" in options)

    def _run_file(self, file: Path, shares_namespace: bool) -> None:
        """Execute `file` as the `%run` magic does. `shares_namespace` is its `-i` option."""
        if shares_namespace or file.suffix == ".ipynb":
            document = read_document(file)
            register_cell_sources(document)
            for statement in Outline(document).statements:
                if statement.code:
                    self.execute_code(statement.code)
            return
        script = {"__name__": "__main__", "__file__": str(file.resolve())}
        directory = str(file.resolve().parent)
        sys.path.insert(0, directory)
        try:
            exec(compile(file.read_bytes(), script["__file__"], "exec", dont_inherit=True), script)
        finally:
            sys.path.remove(directory)
            self.user_ns |= {
                name: value for name, value in script.items() if not name.startswith("__")
            }

    def _parse_arguments(self, line: str) -> tuple[set[str], list[str]]:
        tokens = [
            token.strip("\"'") for token in shlex.split(self._expand_variables(line), posix=False)
        ]
        options = {token for token in tokens if token.startswith("-")}
        return options, [token for token in tokens if token not in options]

    def _expand_variables(self, line: str) -> str:
        """Replace `$name` and `{name}` in `line` with the value of the variable."""
        return re.sub(
            r"\$(\w+)|\{(\w+)\}", lambda m: str(self.user_ns.get(m[1] or m[2], m[0])), line
        )


class _MutedStream(io.TextIOBase):
    """A standard stream that discards writes during loading, and forwards them afterwards.

    A log handler that is created during loading keeps a reference to this stream.
    """

    def __init__(self, stream: str) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        stream = getattr(sys, self._stream)
        return len(text) if isinstance(stream, _MutedStream) else int(stream.write(text))


def _run_coroutine_in_thread(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run `coroutine` in a new thread, because this thread may already run an event loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_asyncio_run, coroutine).result()


def _reject_keyboard_input(*_: object) -> str:
    raise EOFError(
        "input() and breakpoint() require keyboard input, which is unavailable during grading"
    )
