"""Determine from a function's bytecode which names it reads, and which it only writes."""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR")
WRITE_METHODS = frozenset(
    {"append", "appendleft", "extend", "add", "update", "clear", "put_nowait"}
)


class NameUsage(NamedTuple):
    """The global variables, closure variables and attributes that a function uses."""

    variables: frozenset[str]
    attributes: frozenset[str]
    read_names: frozenset[str]
    """The variables and attributes whose value can affect what the function does."""
    assigned_names: frozenset[str]
    reset_names: frozenset[str]
    """The variables that the function assigns or clears before any read, branch or `await`."""


@lru_cache(maxsize=1024)
def analyze_code(code: CodeType) -> NameUsage:
    """Return the names that `code` and its nested functions use."""
    variables: set[str] = set()
    attributes: set[str] = set()
    read_names: set[str] = set()
    assigned_names: set[str] = set()
    reset_names: set[str] = set()
    is_unconditional = True
    instructions = list(dis.get_instructions(code))
    for instruction in instructions:
        operation, name = instruction.opname, instruction.argval
        if operation == "GET_AWAITABLE" or "JUMP" in operation or operation == "FOR_ITER":
            is_unconditional = False
        if operation in _STORES:
            assigned_names.add(name)
        is_reset = operation == "STORE_GLOBAL"
        if operation in _VARIABLE_LOADS or operation in _ATTRIBUTE_LOADS:
            (variables if operation in _VARIABLE_LOADS else attributes).add(name)
            consumers = _list_consumers(instruction, instructions)
            if not any(map(_is_write, consumers)):
                read_names.add(name)
            is_reset = bool(consumers) and consumers[0].argval == "clear"
        if is_reset and is_unconditional and name not in read_names:
            reset_names.add(name)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested_usage = analyze_code(constant)
            variables |= nested_usage.variables
            attributes |= nested_usage.attributes
            read_names |= nested_usage.read_names
            assigned_names |= nested_usage.assigned_names
    return NameUsage(
        *map(frozenset, (variables, attributes, read_names, assigned_names, reset_names))
    )


def _list_consumers(
    load: dis.Instruction, instructions: list[dis.Instruction]
) -> list[dis.Instruction]:
    """Return the instructions after `load` whose source expression begins with that of `load`.

    Source positions, unlike the layout of the stack, are the same in every version of Python.
    """
    start = _get_source_start(load)
    return [
        instruction
        for instruction in instructions
        if instruction.offset > load.offset and start and _get_source_start(instruction) == start
    ]


def _get_source_start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    positions = instruction.positions
    if positions is None or positions.col_offset is None:
        return None
    return positions.lineno, positions.col_offset


def _is_write(instruction: dis.Instruction) -> bool:
    """Return whether `instruction` is part of `x[k] = v`, `x.a = v`, `x += v` or `x.append(v)`."""
    if instruction.opname in _ATTRIBUTE_LOADS:
        return instruction.argval in WRITE_METHODS
    return instruction.opname in _STORES
