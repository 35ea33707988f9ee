"""Find the module-level variables that a process's function can read."""

from __future__ import annotations

import inspect
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from retrylab.core.execution.frames import is_user_file
from retrylab.core.execution.user_modules import is_user_module
from retrylab.sim.module_state.bytecode import WRITE_METHODS, analyze_code
from retrylab.sim.module_state.snapshot import (
    MAX_ITEMS,
    get_attributes,
    is_user_class,
)

_MAX_OBJECTS = 20_000
_ATOMIC_TYPES = (str, bytes, int, float, bool, type(None))
_CODE_TYPES = (FunctionType, MethodType, BuiltinMethodType, ModuleType, type, property)
_HANDLER_ATTRIBUTES = (
    *("app", "router", "routes", "endpoint", "dependant", "dependencies", "call"),
    *("original_router", "user_middleware", "cls", "kwargs", "view_functions", "__wrapped__"),
)
"""The attributes through which a framework's app or decorator refers to the user's functions."""


class Variable(NamedTuple):
    """A global variable, or an attribute, default or closure variable of a module-level object."""

    name: str
    identity: Hashable
    get_value: Callable[[], object]
    is_reset_at_start: bool = False
    constant_name: str | None = None
    """The identifier of a variable with an immutable value, which only an assignment can change."""
    ignored_attributes: frozenset[str] = frozenset()
    """The attributes that the process writes and never reads."""


class _Reference(NamedTuple):
    """A value that is reachable from the code, and its module-level variable, if any."""

    value: Any
    variable: Variable | None = None
    identifier: str | None = None
    """The name under which the code accesses the value, or None if any use counts as a read."""


class VariableUsage(NamedTuple):
    read_variables: list[Variable]
    assigned_names: set[str]


def find_variables(entry_function: object, scenario: object) -> VariableUsage:
    """Return the module-level variables that `entry_function` or the code that it uses accesses.

    The globals of `scenario` name the objects that are passed in a closure or as arguments.
    """
    finder = _VariableFinder()
    finder.add_namespace(get_function_globals(entry_function))
    finder.add_namespace(get_function_globals(scenario))
    return VariableUsage(finder.find_variables(entry_function), finder.assigned_names)


def get_inner_function(function: Any) -> Any:
    """Unwrap the partials and bound methods of `function`, and return the underlying function."""
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    return function


def get_function_globals(function: object) -> Mapping[str, Any]:
    function = get_inner_function(function)
    return function.__globals__ if _is_user_function(function) else {}


def _is_user_function(value: object) -> bool:
    return type(value) is FunctionType and is_user_file(value.__code__.co_filename)


def _read_cell(cell: CellType) -> object:
    with suppress(ValueError):
        return cell.cell_contents
    return None


def _create_entry_reference(
    namespace: Mapping[str, Any], key: str, name: str, owner: object = None
) -> _Reference:
    """Return a reference to `namespace[key]`, as the variable `name`.

    `owner` identifies a namespace that is a temporary proxy, such as the `__dict__` of a class.
    """
    identity = id(namespace if owner is None else owner), key
    return _Reference(
        namespace.get(key), Variable(name, identity, partial(namespace.get, key)), key
    )


class _VariableFinder:
    def __init__(self) -> None:
        self.assigned_names: set[str] = set()
        self._global_locations: dict[int, tuple[Mapping[str, Any], str]] = {}
        """Maps the ID of each mutable global object to its namespace and name."""
        self._has_filtered_attributes = False
        self._attribute_names: set[str] = set()
        self._read_names: set[str] = set()

    def add_namespace(self, namespace: Mapping[str, Any]) -> None:
        for name, value in list(namespace.items()):
            # IPython keeps earlier results in variables such as `_` and `_7`.
            if type(value) not in _ATOMIC_TYPES and name.strip("_0123456789"):
                self._global_locations.setdefault(id(value), (namespace, name))

    def find_variables(self, entry_function: object) -> list[Variable]:
        # An attribute's name can lead to more code, and that code can use more attributes.
        attribute_count = -1
        while attribute_count != len(self._attribute_names):
            attribute_count = len(self._attribute_names)
            references = list(islice(self._iter_references(entry_function), _MAX_OBJECTS))
            if not self._has_filtered_attributes:
                break
        function = get_inner_function(entry_function)
        reset_names: frozenset[str] = frozenset()
        if _is_user_function(function):
            reset_names = analyze_code(function.__code__).reset_names
        unread_attributes = frozenset(self._attribute_names - self._read_names)
        variables = {}
        for value, variable, identifier in references:
            if variable is None or issubclass(type(value), _CODE_TYPES):
                continue
            variable = variable._replace(
                is_reset_at_start=identifier in reset_names,
                constant_name=identifier if type(value) in _ATOMIC_TYPES else None,
            )
            if is_user_class(type(value)):  # Any of its methods may read it, even `add`.
                identity = variable.identity, unread_attributes
                variable = variable._replace(
                    identity=identity, ignored_attributes=unread_attributes
                )
            elif identifier is not None and identifier not in self._read_names:
                continue
            variables[variable.identity] = variable
        return list(variables.values())

    def _iter_references(self, entry_function: object) -> Iterator[_Reference]:
        pending = deque([_Reference(entry_function)])
        visited: dict[tuple[int, bool], object] = {}
        while pending:
            reference = pending.popleft()
            value = reference.value
            if not reference.variable and id(value) in self._global_locations:
                namespace, name = self._global_locations[id(value)]
                variable = _create_entry_reference(namespace, name, name).variable
                reference = reference._replace(variable=variable)
            yield reference
            key = id(value), bool(reference.variable)
            if type(value) not in _ATOMIC_TYPES and key not in visited:
                visited[key] = value
                pending.extend(self._iter_members(value, reference.variable))

    def _iter_members(self, value: Any, variable: Variable | None) -> Iterator[_Reference]:
        """Yield a `_Reference` to each object that `value` references.

        `variable` is the module-level variable that holds `value`, or None.
        """
        cls = type(value)
        if cls is FunctionType:
            yield from self._iter_function_members(value, variable)
        elif cls in (MethodType, BuiltinMethodType):
            yield _Reference(getattr(value, "__func__", None))
            if cls is MethodType or value.__name__ not in WRITE_METHODS:
                yield _Reference(value.__self__)
        elif cls in (staticmethod, classmethod, property):
            yield _Reference(value.fget if cls is property else value.__func__)
        elif cls is partial:
            yield from self._iter_partial_members(value)
        elif issubclass(cls, dict | list | tuple):
            items = dict.values(value) if issubclass(cls, dict) else value
            yield from map(_Reference, list(islice(items, MAX_ITEMS)))
        elif issubclass(cls, ModuleType):
            if is_user_module(get_attributes(value)):
                yield from self._iter_attributes(value, value.__name__)
        elif issubclass(cls, type):
            yield from self._iter_class_members(value)
        elif is_user_class(cls):
            yield _Reference(cls)
            yield from self._iter_attributes(value, None)
        else:
            attributes = get_attributes(value)
            for name in _HANDLER_ATTRIBUTES:
                if name in attributes:
                    yield _Reference(attributes[name])
            if variable and "state" in attributes and "router" in attributes:
                yield _create_entry_reference(attributes, "state", f"{variable.name}.state")

    def _iter_partial_members(self, function: partial[Any]) -> Iterator[_Reference]:
        yield _Reference(function.func)
        # The bytecode analysis does not cover parameters, so a list may be only for reporting.
        for argument in (*function.args, *function.keywords.values()):
            if type(argument) is not list:
                yield _Reference(argument)

    def _iter_attributes(self, value: object, name: str | None) -> Iterator[_Reference]:
        """Yield the attributes of `value` that the code uses, as variables if it has a `name`."""
        self._has_filtered_attributes = True
        attributes = get_attributes(value)
        for key in sorted(self._attribute_names & {*attributes}):
            if name:
                yield _create_entry_reference(attributes, key, f"{name}.{key}", value)
            else:
                yield _Reference(attributes[key], None, key)

    def _iter_class_members(self, cls: type) -> Iterator[_Reference]:
        if not is_user_class(cls):
            return
        self._has_filtered_attributes = True
        yield from map(_Reference, cls.__bases__)
        is_module_level = "<locals>" not in cls.__qualname__
        for key, member in vars(cls).items():
            if key in self._attribute_names and is_module_level:
                yield _create_entry_reference(vars(cls), key, f"{cls.__name__}.{key}", cls)
            elif inspect.isfunction(member) and (key in self._attribute_names or "__" in key):
                yield _Reference(member)
            elif key in self._attribute_names or key == "dispatch":
                yield _Reference(member, None, key)

    def _iter_function_members(
        self, function: FunctionType, variable: Variable | None
    ) -> Iterator[_Reference]:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not _is_user_function(function):
            # A library's decorator or app factory holds the user's functions in its closure.
            callables = filter(callable, map(_read_cell, cells.values()))
            yield from map(_Reference, callables)
            return
        usage = analyze_code(code)
        self._attribute_names |= usage.attributes
        self._read_names |= usage.read_names
        self.assigned_names |= usage.assigned_names
        for name in sorted(usage.variables - {*cells, *code.co_cellvars}):
            if name in function.__globals__ or not hasattr(sys.modules["builtins"], name):
                yield _create_entry_reference(function.__globals__, name, name)
        for name, cell in cells.items():
            cell_variable = None
            if variable:
                cell_name = f"{name} (in {variable.name})"
                cell_variable = Variable(cell_name, id(cell), partial(_read_cell, cell))
            yield _Reference(_read_cell(cell), cell_variable, name)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for default in defaults:
            default_variable = None
            if variable and id(default) not in self._global_locations:
                name = f"{variable.name}.__defaults__"
                default_variable = Variable(name, id(default), partial(_return_value, default))
            yield _Reference(default, default_variable)
        if variable:
            for key in sorted(self._attribute_names & {*vars(function)}):
                yield _create_entry_reference(vars(function), key, f"{variable.name}.{key}")


def _return_value(value: object) -> object:
    return value
