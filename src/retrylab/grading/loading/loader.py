"""Load an answer with the value that it has after Jupyter's Run All.

The statements first execute once, in order, as in a kernel. Those that contributed to the answer
execute again at every load, so that each simulated process has its own globals.
"""

from __future__ import annotations

import ast
import gc
import importlib
import os
import random
import sys
import tempfile
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from retrylab.core.execution.user_modules import get_user_modules
from retrylab.grading.loading.ast_utils import get_dotted_name
from retrylab.grading.loading.dynamic_slice import DependencyRecorder, StatementRecord
from retrylab.grading.loading.ipython_stub import ShellStub
from retrylab.grading.loading.kernel_names import describe_kernel_name, find_dynamic_reads
from retrylab.grading.loading.mistake_hints import suggest_quotes
from retrylab.grading.loading.parsing import InvalidSyntax
from retrylab.grading.loading.side_effect_guard import SideEffectGuard, StatementBlockedError
from retrylab.grading.loading.skipped_calls import SkippedResult
from retrylab.grading.loading.source_locations import (
    describe_exception,
    is_library_path,
    is_user_namespace,
    register_cell_sources,
)
from retrylab.grading.loading.statements import CellStatement
from retrylab.grading.loading.static_slice import StaticSlice
from retrylab.grading.loading.working_directory import OmittedFiles, copy_working_directory

__all__ = ["AnswerUndefinedError", "LoadError", "Loader"]

_RANDOM_REPLAY_SECONDS = 0.02
"""The CPU time that each load may spend on statements that only advance a seeded `random`."""
_MAX_WARNINGS = 10


class LoadError(Exception):
    """The answer could not be loaded. The message names the cause and the cell."""


class AnswerUndefinedError(LoadError):
    """The answer's name is unbound after the statements ran, although no required one failed."""


class _ProcessState(NamedTuple):
    """The process-wide state that a statement can change outside its module's globals."""

    path: list[str]
    environ: dict[str, str]
    working_directory: str

    @classmethod
    def capture_state(cls) -> _ProcessState:
        return cls(list(sys.path), dict(os.environ), os.getcwd())

    def restore_state(self) -> None:
        sys.path[:] = self.path
        os.chdir(self.working_directory)
        for name in os.environ.keys() - self.environ.keys():
            del os.environ[name]
        os.environ.update(self.environ.items() - os.environ.items())


@dataclass(eq=False)
class _LoadStep(StatementRecord):
    process_state: _ProcessState | None = None
    """The process state before the step."""
    error: BaseException | None = None
    is_required: bool = False
    """Whether the statement is a definition, or an assignment or import that the answer needs."""
    is_superseded: bool = False
    """Whether the step ran before its dependencies, so that its statement was executed again."""
    results: list[Any] = field(default_factory=list)
    """Cached results of the step's `run` and `explore` calls, which cannot nest inside a run."""


class Loader:
    """A callable that builds the answer in a new module on each call.

    Enter `activate_environment`, and call `prepare_answer` once before the first load.
    """

    def __init__(
        self,
        selection: StaticSlice,
        excluded_statements: Mapping[int, str] = {},
        on_step: Callable[[CellStatement | None], object] = lambda statement: None,
    ) -> None:
        """Create a loader for the answer of `selection`.

        `excluded_statements` maps the index of each statement to skip to the reason. `on_step` is
        called with each statement before its first execution, and with None after the last.
        """
        self.selection = selection
        self._excluded_statements = excluded_statements
        self._on_step = on_step
        self._steps: list[_LoadStep] = []
        self._failures: dict[CellStatement, BaseException] = {}
        self._random_steps: list[StatementRecord] = []
        self._random_seconds = 0.0
        self._state_without_user_modules: tuple[int, str] | None = None
        """The size and last key of `sys.modules` when it last contained no user module."""
        self.warnings: list[str] = []
        self.failure_hints: list[str] = []
        """Warnings that are shown only if the answer fails."""
        self._divergences: list[str] = []
        self._omitted_files = OmittedFiles()

    def describe_divergence(self) -> str:
        """Describe a dependency of the answer that exists in Jupyter but not in grading, or return
        "".

        If such a dependency exists, a failed check does not imply an incorrect answer.
        """
        return next(iter(self._divergences), "") or self._omitted_files.describe_access()

    @contextmanager
    def activate_environment(self) -> Iterator[None]:
        """Run the enclosed code in a copy of the answer's directory.

        The process-wide state is restored on exit.
        """
        document = self.selection.outline.document
        register_cell_sources(document)
        with ExitStack() as cleanup:
            temporary_directory = tempfile.TemporaryDirectory(
                prefix="retrylab-", ignore_cleanup_errors=True
            )
            self._temporary_directory = Path(cleanup.enter_context(temporary_directory)).resolve()
            directory_copy = copy_working_directory(
                document, self._temporary_directory / "copy", self._omitted_files
            )
            cleanup.enter_context(self._omitted_files.record_access())
            directory_copy.mkdir(exist_ok=True)
            is_script = not any(cell.label for cell in document.cells)
            self._file = directory_copy / Path(document.name).name if is_script else None
            # A kernel may have imported outdated versions of the user's modules.
            stale_modules = {
                name: module
                for name, module in get_user_modules(sys.modules).items()
                if "_exercises_" not in name
            }
            stale_modules["__main__"] = sys.modules["__main__"]
            cleanup.callback(
                sys.modules.update, {name: sys.modules.pop(name) for name in stale_modules}
            )
            self._library_modules = {*sys.modules, "__main__"}
            cleanup.callback(self._unload_user_modules)
            cleanup.callback(_ProcessState.capture_state().restore_state)
            cleanup.callback(random.setstate, random.getstate())
            cleanup.callback(setattr, sys, "dont_write_bytecode", sys.dont_write_bytecode)
            cleanup.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
            sys.dont_write_bytecode, tempfile.tempdir = True, str(self._temporary_directory)
            os.chdir(directory_copy)
            # As in a kernel, the working directory follows the standard library and precedes
            # site-packages.
            site_indexes = (index for index, path in enumerate(sys.path) if "-packages" in path)
            sys.path.insert(next(site_indexes, len(sys.path)), "")
            sys.path[:] = [path for path in sys.path if path != str(document.directory)]
            yield

    def prepare_answer(self) -> Any:
        """Execute the statements for the first time, and return the answer or raise `LoadError`."""
        name, shell = self.selection.name, ShellStub(self._file)
        recorder = DependencyRecorder(shell.user_ns, lambda: self._find_user_modules().values())
        self._process_state = _ProcessState.capture_state()
        with (
            shell.patch_for_loading(),
            warnings.catch_warnings(action="ignore"),
            ExitStack() as cleanup,
        ):
            if gc.isenabled():  # Collection pauses would count as a statement's CPU time.
                cleanup.callback(gc.enable)
                gc.disable()
            self._run_statements(shell, recorder)
        self._on_step(None)
        required_steps, read_names = recorder.compute_slice(name, self._random_steps)
        self._steps = [step for step in self._steps if step in required_steps]
        self._report_failures(read_names - shell.user_ns.keys())
        self._divergences = list(self._find_divergences(read_names, shell.user_ns))
        if name not in shell.user_ns:
            raise AnswerUndefinedError
        global_values = [shell.user_ns.get(global_name) for global_name in read_names - {name}]
        has_mutable_global = any(not isinstance(value, Hashable) for value in global_values)
        if has_mutable_global and self.selection.answer_calls:
            location = self.selection.outline.format_location(self.selection.answer_calls[0])
            self.failure_hints.append(
                f"{location} calls {name}, and grading skips that call: "
                "every process starts with its global variables fresh."
            )
        return shell.user_ns[name]

    def __call__(self) -> Any:
        self._unload_user_modules()
        shell, process_state = ShellStub(self._file), self._process_state
        with shell.patch_for_loading():
            for step in self._steps:
                if step.process_state and step.process_state is not process_state:
                    process_state = step.process_state
                    process_state.restore_state()
                results = iter(step.results)
                shell.experiment_handler = lambda *_, cached=results, **__: next(
                    cached, SkippedResult()
                )
                try:
                    assert step.statement.code
                    with self._guard_side_effects(step):
                        shell.execute_code(step.statement.code)
                except (Exception, SystemExit) as error:
                    if not step.error and not isinstance(error, OSError):
                        raise
                    if not step.error:  # A later cell removed a file that this step reads.
                        shell.user_ns |= step.bindings
        if any(step.process_state is not self._process_state for step in self._steps):
            self._process_state.restore_state()
        return shell.user_ns[self.selection.name]

    def _run_statements(self, shell: ShellStub, recorder: DependencyRecorder) -> None:
        """Execute the selected statements in `shell`, and retry any that preceded a dependency."""
        deferred: dict[str | None, list[_LoadStep]] = defaultdict(list)
        queue = deque(self.selection.statements)

        def resume_steps(steps: list[_LoadStep]) -> None:
            for step in reversed(steps):
                binders = [recorder.binders.get(name, step) for name in step.statement.binds]
                if all(binder is step or binder.statement in self._failures for binder in binders):
                    step.is_superseded = True
                    queue.appendleft(step.statement)

        for _ in range(2):
            while queue:
                step = self._run_statement(queue.popleft(), shell, recorder)
                self._steps.append(step)
                if isinstance(step.error, NameError) and step.error.name not in shell.user_ns:
                    deferred[step.error.name].append(step)
                elif isinstance(step.error, ImportError | FileNotFoundError):
                    deferred[None].append(step)
                for name in step.bindings.keys() & deferred.keys():
                    resume_steps(deferred.pop(name))
            resume_steps(deferred.pop(None, []))
        self._steps = [step for step in self._steps if not step.is_superseded]

    def _run_statement(
        self, statement: CellStatement, shell: ShellStub, recorder: DependencyRecorder
    ) -> _LoadStep:
        step = _LoadStep(statement, process_state=self._process_state)

        def run_experiment(name: str, *args: Any, **kwargs: Any) -> Any:
            if name == "check" or not self.selection.is_required_statement(statement):
                return SkippedResult()
            with shell.suspend_patches():
                function = getattr(sys.modules["retrylab"], name)
                step.results.append(function(*args, **kwargs | {"echo": False}))
            return step.results[-1]

        shell.experiment_handler = run_experiment
        self._failures.pop(statement, None)
        self._on_step(statement)
        random_state, start_time = random.getstate(), time.thread_time()
        try:
            if reason := self._get_skip_reason(statement, shell.user_ns):
                raise StatementBlockedError(reason)
            assert statement.code
            if statement.import_path and not is_library_path(statement.import_path):
                importlib.invalidate_caches()  # A cell may just have written the module.
            step.is_required = statement.is_definition or self.selection.is_required_statement(
                statement
            )
            with recorder.record_step(step), self._guard_side_effects(step):
                shell.execute_code(statement.code)
        except (Exception, SystemExit) as error:
            step.error = self._failures[statement] = error
        process_state = _ProcessState.capture_state()
        if process_state != self._process_state:
            self._process_state = process_state
        self._track_random_state(
            step, random.getstate() != random_state, time.thread_time() - start_time
        )
        return step

    def _guard_side_effects(self, step: _LoadStep) -> AbstractContextManager[None]:
        return SideEffectGuard.restrict_to_directory(
            self._temporary_directory, files_only=step.is_required
        )

    def _track_random_state(self, step: _LoadStep, has_state_changed: bool, seconds: float) -> None:
        """Repeat `step` at every load if it seeds `random`, or advances it after a seed.

        `seconds` is the step's CPU time, which `_RANDOM_REPLAY_SECONDS` limits.
        """
        is_seeding = not step.referenced_names.isdisjoint(("seed", "manual_seed", "setstate"))
        if not is_seeding and not (has_state_changed and self._random_steps):
            return
        location = self.selection.outline.format_location(step.statement)
        if seconds + (0 if is_seeding else self._random_seconds) <= _RANDOM_REPLAY_SECONDS:
            self._random_seconds += seconds
            self._random_steps.append(step)
            if is_seeding and has_state_changed and len(self._random_steps) == 1:
                self.failure_hints.append(
                    f"{location} seeds `random`, and does so at every process start."
                )
        elif is_seeding and "random" in self.selection.required_names:
            self.warnings.append(
                f"{location} seeds `random`, but is too slow to run at each start."
            )

    def _get_skip_reason(self, statement: CellStatement, namespace: dict[str, Any]) -> str:
        """Return the reason to skip `statement`, or "" if it may be executed."""
        if isinstance(statement.node, InvalidSyntax):
            return f"has a syntax error: {statement.node.reason}"
        if statement.is_infinite_loop:
            return "is an endless loop"
        match statement.node:
            case ast.Assign([ast.Attribute(owner, attribute) as target]):
                root, *path = get_dotted_name(owner).split(".")
                value = namespace.get(root)
                for part in path:
                    value = getattr(value, "__dict__", {}).get(part)
                module = sys.modules.get(value.__module__) if isinstance(value, type) else value
                is_library = isinstance(module, ModuleType) and not is_user_namespace(vars(module))
                if is_library and hasattr(value, attribute) and (value, attribute) != (sys, "path"):
                    return f"replaces {get_dotted_name(target)}, which the grader relies on too"
        return self._excluded_statements.get(statement.index, "")

    def _report_failures(self, missing_names: set[str]) -> None:
        """Raise `LoadError` if the answer requires a failed statement, or else record warnings."""
        selection = self.selection
        assert selection.definition
        fatal = [statement for statement in self._failures if statement.binds & missing_names]
        fatal += [
            statement
            for statement in self._failures
            if statement.index == selection.definition.index
            and (statement.is_definition or statement.is_assignment or not statement.code)
        ]
        if not fatal and selection.name in missing_names:
            fatal = [statement for statement in self._failures if statement.is_dynamic]
        if fatal:
            cause = self._find_root_cause(fatal[-1])
            raise LoadError(self._describe_failure(cause)) from self._failures[cause]
        for statement, error in self._failures.items():
            note = (
                f"{self._describe_failure(statement)} The answer was graded without that statement."
            )
            if isinstance(statement.node, ast.Assert):
                continue
            if selection.can_affect_answer(statement):
                self.warnings.append(note)
            elif isinstance(error, StatementBlockedError) and statement.code:
                self.failure_hints.append(note)
        del self.warnings[_MAX_WARNINGS:], self.failure_hints[_MAX_WARNINGS:]

    def _find_root_cause(self, statement: CellStatement) -> CellStatement:
        """Follow `NameError`s from `statement` to the failed statement that caused them."""
        failed_binders = {name: failed for failed in self._failures for name in failed.binds}
        error = self._failures[statement]
        while isinstance(error, NameError) and error.name in failed_binders:
            statement = failed_binders.pop(error.name)
            error = self._failures[statement]
        return statement

    def _find_divergences(self, read_names: set[str], namespace: dict[str, Any]) -> Iterator[str]:
        """Yield a description of each dependency that exists in Jupyter but not in grading.

        `read_names` are the globals that the answer reads, also inside function bodies.
        """
        outline = self.selection.outline
        for step in self._steps:
            names = (step.deferred_reads & read_names).union(find_dynamic_reads(step.statement))
            for name in sorted(names - namespace.keys()):
                if cause := describe_kernel_name(name, outline):
                    yield f"{outline.format_location(step.statement)} {cause}"
        for statement, error in self._failures.items():
            was_skipped = (
                isinstance(error, StatementBlockedError)
                and statement.code
                and not statement.is_infinite_loop
            )
            is_divergent = was_skipped or self._describe_name_error(error)
            # Printing a value, or asserting something about it, does not change the answer.
            if (
                is_divergent
                and self.selection.can_affect_answer(statement)
                and not statement.is_inspection
            ):
                yield self._describe_failure(statement)

    def _describe_name_error(self, error: BaseException) -> str:
        if isinstance(error, NameError) and error.name:
            return describe_kernel_name(error.name, self.selection.outline)
        return ""

    def _describe_failure(self, statement: CellStatement) -> str:
        error = self._failures[statement]
        if cause := self._describe_name_error(error):
            return f"{self.selection.outline.format_location(statement)} {cause}"
        if isinstance(error, NameError) and (advice := suggest_quotes(statement.node, error)):
            return f"{self.selection.outline.format_location(statement)}: {advice}"
        description = (
            f"{error}." if isinstance(error, StatementBlockedError) else describe_exception(error)
        )
        return f"{self.selection.outline.format_location(statement)} {description}"

    def _unload_user_modules(self) -> None:
        """Remove the user's modules from `sys.modules`, so that each load imports them again."""
        for name in self._find_user_modules():
            del sys.modules[name]

    def _find_user_modules(self) -> dict[str, ModuleType]:
        """Return the imported user modules, by name."""
        module_state = (len(sys.modules), next(reversed(sys.modules)))
        if module_state == self._state_without_user_modules:
            return {}
        new_names = sys.modules.keys() - self._library_modules
        user_modules = get_user_modules(new_names)
        self._library_modules |= new_names - user_modules.keys()
        self._state_without_user_modules = None if user_modules else module_state
        return user_modules
