"""Trace the first execution of the statements, to find those that each load must repeat.

A step is one execution of a statement. It is in the slice if it bound a name, or mutated an object,
that the answer or another step in the slice reads. A mutation that cannot be ruled out is assumed
to have happened.
"""

from __future__ import annotations

import ast
import gc
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from operator import is_
from typing import Any

from retrylab.core.execution.debug_info import ANSWER_MARKER
from retrylab.grading.loading.ast_utils import (
    REFLECTIVE_NAMES,
    find_global_names,
    find_reflective_names,
    walk_nested_code,
)
from retrylab.grading.loading.skipped_calls import SkippedResult
from retrylab.grading.loading.source_locations import is_user_namespace
from retrylab.grading.loading.statements import CellStatement

__all__ = ["DependencyRecorder", "StatementRecord"]

_MAX_TRACKED_REFERENTS = 256
"""The number of referents compared per value. Without a limit, the total cost is quadratic."""
_ABSENT = object()
# CPython's Py_TPFLAGS_HEAPTYPE and Py_TPFLAGS_IMMUTABLETYPE.
_HEAP_TYPE = 0x200
_IMMUTABLE_TYPE = 0x100
_IMMUTABLE_TYPES = (
    *(type(None), type(...), int, float, complex, str, bytes, range, re.Pattern, SkippedResult),
    *(types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType),
)
# The garbage collector's referents are the complete state of an instance of these types.
_GC_TRANSPARENT_TYPES = {
    *(object, dict, list, set, frozenset, tuple, deque, defaultdict, OrderedDict, partial),
    *(property, staticmethod, classmethod, types.CellType, types.MappingProxyType),
    *(types.BuiltinMethodType, types.MethodType, types.SimpleNamespace),
}


@dataclass(eq=False)
class StatementRecord:
    """The reads and writes of one execution of one statement."""

    statement: CellStatement
    referenced_names: set[str] = field(default_factory=set)
    """Every name and attribute in the user code that the step executed."""
    dependencies: set[StatementRecord] = field(default_factory=set)
    """The steps that bound the globals that this step read."""
    reachable_ids: set[int] = field(default_factory=set)
    """The ids of the objects that were reachable from the globals that the step read."""
    deferred_reads: set[str] = field(default_factory=set)
    """The globals that the functions defined by the step read when they are called."""
    bindings: dict[str, Any] = field(default_factory=dict)


class DependencyRecorder:
    """Records which steps bind each global of `namespace`, and which mutate each object."""

    def __init__(
        self, namespace: dict[str, Any], get_modules: Callable[[], Iterable[object]]
    ) -> None:
        """Create a recorder for the globals in `namespace`.

        `get_modules` returns the user's modules, which any code can access with an import.
        """
        self._namespace, self._get_modules = namespace, get_modules
        self.binders: dict[str, StatementRecord] = {}
        self._mutators: dict[int, list[StatementRecord]] = defaultdict(list)
        self._objects: dict[int, object] = {}
        """The tracked objects by id. They are kept alive so that no id is reused."""

    @contextmanager
    def record_step(self, step: StatementRecord) -> Iterator[None]:
        """Record the reads, bindings and mutations of the enclosed code in `step`."""
        namespace, statement = self._namespace, step.statement
        entered_code: dict[int, types.CodeType] = {}
        initial_values: dict[str, object] = {}
        snapshots: dict[int, list[object] | None] = {}
        stored_names: set[str] = set()

        def trace_call(frame: types.FrameType, event: str, argument: object) -> None:
            """Snapshot the globals that the user code of `frame` accesses, before its first
            execution.
            """
            if frame.f_globals is not namespace or id(frame.f_code) in entered_code:
                return
            code = entered_code[id(frame.f_code)] = frame.f_code
            reads, binds = find_global_names(code)
            if statement.import_path:
                # The rest of an import runs in other modules, which tracing would only slow down.
                sys.settrace(None)
            step.referenced_names.update(code.co_names)
            if find_reflective_names(code) or statement.is_dynamic:
                reads |= namespace.keys()
            for inner in walk_nested_code(code):
                step.deferred_reads |= find_global_names(inner)[0] | find_reflective_names(inner)
            stored_names.update(binds)
            for name in reads | binds:
                initial_values.setdefault(name, namespace.get(name, _ABSENT))
            for name in reads - _get_loop_variables(statement):
                if name in self.binders:
                    step.dependencies.add(self.binders[name])
                    self._snapshot_reachable(namespace.get(name), snapshots, _MAX_TRACKED_REFERENTS)

        for module in self._get_modules() if statement.import_path or statement.is_dynamic else ():
            self._snapshot_reachable(module, snapshots, _MAX_TRACKED_REFERENTS)
        tracers = sys.gettrace(), threading.gettrace()
        sys.settrace(trace_call)
        threading.settrace(trace_call)
        try:
            yield
        finally:
            sys.settrace(tracers[0])
            threading.settrace(tracers[1])
            step.reachable_ids = set(snapshots)
            for key, referents in snapshots.items():
                current_referents = referents is not None and _get_referents(
                    self._objects[key], _MAX_TRACKED_REFERENTS
                )
                if not _has_same_referents(referents, current_referents):
                    self._mutators[key].append(step)
            is_dynamic = statement.is_dynamic or step.referenced_names & REFLECTIVE_NAMES
            for name in chain(
                initial_values, namespace.keys() - initial_values.keys() if is_dynamic else ()
            ):
                value = namespace.get(name, _ABSENT)
                rebound = value is not initial_values.get(name, _ABSENT)
                if name in stored_names and not rebound and name in self.binders:
                    step.dependencies.add(self.binders[name])
                if rebound or name in stored_names:
                    self.binders[name] = step
                    if value is not _ABSENT:
                        step.bindings[name] = value
            if statement.is_definition:
                step.deferred_reads |= statement.uses

    def compute_slice(
        self, name: str, required_steps: Iterable[StatementRecord]
    ) -> tuple[set[StatementRecord], set[str]]:
        """Return the steps that `name` and `required_steps` depend on, and the globals read.

        The steps include `required_steps`. The globals are those that are read after all steps have
        run.
        """
        steps: set[StatementRecord] = set()
        names: set[str] = set()
        snapshots: dict[int, list[object] | None] = {}
        pending: list[StatementRecord | str] = [name, *required_steps]
        for module in self._get_modules():
            for key in self._snapshot_reachable(module, snapshots, sys.maxsize):
                pending += self._mutators.get(key, ())
        while pending:
            item, unvisited = pending.pop(), []
            if isinstance(item, StatementRecord) and item not in steps:
                steps.add(item)
                pending += [*item.dependencies, *item.deferred_reads]
                unvisited = [self._objects[key] for key in item.reachable_ids]
            elif isinstance(item, str) and item not in names:
                names.add(item)
                if item in REFLECTIVE_NAMES:
                    pending += self._namespace
                if item in self.binders:
                    pending.append(self.binders[item])
                    unvisited = [self._namespace.get(item)]
            for value in unvisited:
                for key in self._snapshot_reachable(value, snapshots, sys.maxsize):
                    pending += self._mutators.get(key, ())
        return steps, names

    def _snapshot_reachable(
        self, value: Any, snapshots: dict[int, list[object] | None], max_referents: int
    ) -> list[int]:
        """Add the referents of each object reachable from `value` to `snapshots`, by id.

        A snapshot is None if a mutation of the object could not be detected. Return the added ids.
        """
        pending, visited_ids = deque([value]), []
        while pending:
            value = pending.popleft()
            if type(value) in _IMMUTABLE_TYPES or id(value) in snapshots:
                continue
            self._objects[id(value)] = value
            visited_ids.append(id(value))
            referents = (
                _get_referents(value, max_referents) if len(visited_ids) < max_referents else None
            )
            value_type: type = type(value)
            snapshots[id(value)] = referents if _has_observable_state(value_type) else None
            pending += referents or ()
        return visited_ids


def _get_loop_variables(statement: CellStatement) -> set[str]:
    """Return the targets of the `for` loop `statement` whose previous values it does not read."""
    loop = statement.node
    if not isinstance(loop, ast.For) or loop.orelse:
        return set()
    target, source = (
        {node.id for node in ast.walk(part) if isinstance(node, ast.Name)}
        for part in (loop.target, loop.iter)
    )
    return (target & statement.binds) - source


def _has_same_referents(old: list[object] | None, new: Any) -> bool:
    return old is not None and new is not None and len(old) == len(new) and all(map(is_, old, new))


def _get_referents(value: Any, max_referents: int) -> list[object] | None:
    """Return the objects that `value` refers to, or None for a container over `max_referents`.

    Library modules and classes are not traversed.
    """
    value_type = type(value)
    if value_type in (dict, list, set, frozenset, tuple, deque) and len(value) > max_referents:
        return None
    if issubclass(value_type, types.ModuleType):
        module_globals = vars(value)
        return (
            [module_globals]
            if is_user_namespace(module_globals) and ANSWER_MARKER not in module_globals
            else []
        )
    if issubclass(value_type, type):
        if not is_user_namespace(getattr(sys.modules.get(value.__module__), "__dict__", {})):
            return []
        return [*chain(*vars(value).items()), *value.__bases__, *type.__subclasses__(value)]
    if value_type is types.FunctionType:
        function_globals = value.__globals__
        is_in_user_module = ANSWER_MARKER not in function_globals and is_user_namespace(
            function_globals
        )
        state = [value.__defaults__, value.__kwdefaults__, vars(value), *(value.__closure__ or ())]
        state += [value.__code__, value.__name__, value.__doc__, value.__annotations__]
        return [*state, function_globals] if is_in_user_module else state
    # The garbage collector reports neither a weak reference's target nor an array's contents.
    if issubclass(value_type, weakref.ref):
        return [value(), *gc.get_referents(value)]
    if issubclass(value_type, getattr(sys.modules.get("numpy"), "ndarray", ())):
        items = value.flat if value.dtype.hasobject else ()
        return [value.base, *items, *gc.get_referents(value)]
    if value_type is dict:
        return [*chain(*(pair for pair in value.items() if pair[0] != "__builtins__"))]
    return [*gc.get_referents(value), *(dict.keys(value) if issubclass(value_type, dict) else ())]


@cache
def _has_observable_state(value_type: type) -> bool:
    """Return whether every mutation of a `value_type` instance changes its referents.

    That is false for a class written in C that may have internal state, such as an iterator.
    """
    if issubclass(value_type, type | types.ModuleType | types.FunctionType):
        return True
    return not any(map(_may_add_hidden_state, value_type.__mro__))


def _may_add_hidden_state(base: type) -> bool:
    if base in _GC_TRANSPARENT_TYPES or issubclass(base, BaseException):
        return False
    attributes = vars(base)
    is_value_type = attributes.get("__hash__") is not None and "__eq__" in attributes
    is_mutable_heap_type = base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    has_c_constructor = isinstance(attributes.get("__new__"), types.BuiltinFunctionType)
    is_python_class = is_mutable_heap_type and not has_c_constructor
    return not (is_value_type or is_python_class)
