"""Track which process writes a module-level variable, and stop the run before another reads it."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

from retrylab.core.execution.schedule import Schedule
from retrylab.core.processes.supervisor import ProcessInstance
from retrylab.sim.loop import Owner
from retrylab.sim.module_state.discovery import Variable, find_variables, get_inner_function
from retrylab.sim.module_state.snapshot import Snapshot, compare_safely
from retrylab.sim.process import VirtualProcess
from retrylab.sim.state_tracking import IS_STATE_TRACKED

_MAX_RESIDUAL_VALUES = 256
_EMPTY_CONTENTS: tuple[list[object], ...] = ([], [0], [set()])
"""The `Snapshot.content` of None or an empty dict, of 0 or an empty list, and of an empty set."""


class _ResidualValue(NamedTuple):
    """A value that a process wrote, and that its variable still held when an earlier run ended."""

    writer_name: str
    snapshot: Snapshot


_residual_values: dict[Hashable, _ResidualValue] = {}
"""Keyed by `Variable.identity`. Kept between searches, which share a notebook's variables."""


class _WatchedVariable:
    """The state of one variable during one run."""

    def __init__(self, variable: Variable, cache: VariableCache) -> None:
        self._take_snapshot = partial(cache.take_snapshot, variable)
        self.snapshot = self._take_snapshot()
        self.writer: ProcessInstance | None = None
        """The last process that changed the variable in this run."""
        self.writer_name: str | None = None
        """The name of the process whose data the variable holds, in this run or an earlier one."""
        self._clean_content: list[object] | None = self.snapshot.content
        residual = _residual_values.pop(variable.identity, None)
        if residual and residual.snapshot.is_current():
            self.writer_name, self._clean_content = residual.writer_name, None

    def record_change(self, writer: ProcessInstance | None) -> None:
        """Take a new snapshot, after a callback of `writer`, which is None for the scenario."""
        previous_content = self.snapshot.content
        self.snapshot = self._take_snapshot()
        content = self.snapshot.content
        if compare_safely(content, previous_content):
            return
        is_empty = any(compare_safely(content, empty) for empty in _EMPTY_CONTENTS)
        is_cleared = writer is None and is_empty
        is_scenario_setup = writer is None and self.writer is None
        if is_cleared or is_scenario_setup or compare_safely(content, self._clean_content):
            self.writer, self.writer_name, self._clean_content = None, None, content
        elif writer:
            self.writer, self.writer_name = writer, writer.name


class VariableCache:
    """The variables of each process's function, which are found once per search."""

    def __init__(self, scenario: object) -> None:
        self._scenario = scenario
        self._assigned_names: set[str] = set()
        self._snapshots: dict[Hashable, Snapshot] = {}
        self._is_enabled = IS_STATE_TRACKED.get()
        self._variables: dict[tuple[str, object], list[Variable]] = {}
        self.opaque_names: set[str] = set()
        """The names of the variables that processes read, and whose changes cannot be detected."""

    def get_variables(self, process_name: str, function: object) -> list[Variable]:
        if not self._is_enabled:
            return []
        inner_function = get_inner_function(function)
        key = process_name, getattr(inner_function, "__code__", type(inner_function))
        if key not in self._variables:
            usage = find_variables(function, self._scenario)
            self._variables[key] = usage.read_variables
            self._assigned_names |= usage.assigned_names
        return [
            variable
            for variable in self._variables[key]
            if variable.constant_name is None or variable.constant_name in self._assigned_names
        ]

    def take_snapshot(self, variable: Variable) -> Snapshot:
        """Return a snapshot of `variable`, which is the previous one if that is still current."""
        snapshot = self._snapshots.get(variable.identity)
        if snapshot is None or not snapshot.is_current():
            snapshot = Snapshot(variable.get_value, variable.ignored_attributes)
            self._snapshots[variable.identity] = snapshot
            if snapshot.has_opaque_value:
                self.opaque_names.add(variable.name)
        return snapshot


class ModuleStateMonitor:
    """Stops one run before a process can read a variable that another process has written."""

    def __init__(self, schedule: Schedule, cache: VariableCache) -> None:
        self._schedule, self._cache = schedule, cache
        self._watched: dict[Hashable, _WatchedVariable] = {}
        self._readable: dict[Owner | None, list[tuple[Variable, _WatchedVariable]]] = {}
        self._running_owner: Owner | None = None

    def add_process(self, process: VirtualProcess, function: object) -> None:
        """Watch the variables of `function`, which `process` is about to run."""
        variables = self._cache.get_variables(process.instance.plan_name, function)
        for variable in variables:
            if variable.identity not in self._watched:
                self._watched[variable.identity] = _WatchedVariable(variable, self._cache)
        if variables:
            self._readable[process] = [
                (variable, self._watched[variable.identity]) for variable in variables
            ]
            process.loop.on_owner_switch = self._switch_owner

    def _switch_owner(self, owner: Owner | None) -> None:
        if owner is self._running_owner:
            return
        self._record_changes()
        self._running_owner = owner
        for variable, watched in self._readable.get(owner, ()):
            if watched.writer_name:
                assert isinstance(owner, VirtualProcess)
                self._check_reader(owner.instance, variable, watched)

    def _record_changes(self) -> None:
        owner = self._running_owner
        for watched in self._watched.values():
            if not watched.snapshot.is_current():
                watched.record_change(owner.instance if isinstance(owner, VirtualProcess) else None)

    def _check_reader(
        self, reader: ProcessInstance, variable: Variable, watched: _WatchedVariable
    ) -> None:
        writer = watched.writer
        if writer is reader or self._schedule.finished:
            return
        if variable.is_reset_at_start and (writer is None or writer.dead):
            return
        if writer is None:
            origin = f"{watched.writer_name} changed in an earlier run"
        elif writer.name == reader.name:
            origin = "it changed before it restarted"
        else:
            origin = f"{writer.name} changed"
        self._schedule.termination.request_stop(
            "unsupported",
            f"{reader.name} reads the module-level variable `{variable.name}`, which {origin}. "
            "A real process starts with its own memory, but a process given as a function shares "
            "its module. Create the variable inside make_app or main, keep the data in a store, "
            "or pass the code as an import string.",
        )

    def close(self) -> None:
        """Record the variables that still hold a process's data, for later runs."""
        self._record_changes()
        for identity, watched in self._watched.items():
            if watched.writer_name:
                _residual_values[identity] = _ResidualValue(watched.writer_name, watched.snapshot)
        while len(_residual_values) > _MAX_RESIDUAL_VALUES:
            del _residual_values[next(iter(_residual_values))]
