"""All of retrylab's use of ctypes: CPython's C API and the memory layout of its objects.

The struct offsets are those of CPython 3.11 to 3.14. A wrong offset would corrupt memory, so each
is compared with a value that the interpreter reports before anything is written.
"""

from __future__ import annotations

import ctypes
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import BuiltinFunctionType, ModuleType
from typing import Any

_Function = Callable[..., Any]

_IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_HEADER_SIZE = object.__basicsize__
_POINTER_SIZE = ctypes.sizeof(ctypes.c_void_p)

# Byte offsets in PyTypeObject.
_TP_VECTORCALL_OFFSET = _HEADER_SIZE + 5 * _POINTER_SIZE
_TP_FLAGS = _HEADER_SIZE + 19 * _POINTER_SIZE
_TP_VECTORCALL = _HEADER_SIZE + 48 * _POINTER_SIZE
# Byte offset in PyCFunctionObject. `m_self` is the next field.
_M_ML = _HEADER_SIZE

# CPython calls a built-in as `ml_meth(m_self, arguments)`. For each calling convention, this is
# the C API function with a compatible signature that calls `m_self` with those arguments.
_TRAMPOLINES = {
    0x01: "PyObject_CallObject",  # METH_VARARGS
    0x03: "PyObject_Call",  # METH_VARARGS | METH_KEYWORDS
    0x04: "PyObject_CallObject",  # METH_NOARGS
    0x08: "PyObject_CallOneArg",  # METH_O
    0x82: "PyObject_Vectorcall",  # METH_FASTCALL | METH_KEYWORDS
}
_VECTORCALL_FLAGS = 0x82


class UnsupportedInterpreterError(RuntimeError):
    """Raised when the interpreter is not CPython, or has an unknown object layout."""


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("ml_name", ctypes.c_char_p),
        ("ml_meth", ctypes.c_void_p),
        ("ml_flags", ctypes.c_int),
        ("ml_doc", ctypes.c_char_p),
    )


def raise_in_thread(thread_id: int, exception_type: type[BaseException]) -> None:
    """Raise `exception_type` asynchronously in the thread with the identifier `thread_id`."""
    _require_cpython()
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread_id), ctypes.py_object(exception_type)
    )


def leak_reference(value: object) -> None:
    """Prevent `value` from being finalized, even at interpreter exit.

    Finalizing a coroutine that ignores cancellation would resume it later, or hang the exit.
    """
    _require_cpython()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def is_immutable_type(value: object) -> bool:
    """Return whether `value` is a type that rejects `setattr`, as most C types do."""
    return isinstance(value, type) and bool(value.__flags__ & _IMMUTABLE_TYPE_FLAG)


@contextmanager
def allow_type_mutation(cls: type) -> Iterator[None]:
    """Allow `setattr` and `delattr` on the immutable type `cls` inside the block."""
    _check_type_layout(cls)
    flags = ctypes.c_ulong.from_address(id(cls) + _TP_FLAGS)
    flags.value &= ~_IMMUTABLE_TYPE_FLAG
    try:
        yield
    finally:
        flags.value |= _IMMUTABLE_TYPE_FLAG


def disable_vectorcall(cls: type, undo: ExitStack) -> None:
    """Clear `tp_vectorcall` of `cls` until `undo` closes, so that `cls()` calls `__init__`."""
    _check_type_layout(cls)
    vectorcall = ctypes.c_void_p.from_address(id(cls) + _TP_VECTORCALL)
    undo.callback(setattr, vectorcall, "value", vectorcall.value)
    vectorcall.value = None


def copy_builtin(builtin: _Function) -> _Function:
    """Return a copy of `builtin` that later redirections do not affect."""
    fields = _get_builtin_fields(builtin)
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
    )
    create_function = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    copy: _Function = create_function(*fields, None)
    return copy


def can_redirect_builtin(builtin: _Function) -> bool:
    """Return whether `create_builtin_redirect` supports the calling convention of `builtin`."""
    return _get_method_definition(builtin).ml_flags in _TRAMPOLINES


def create_builtin_redirect(
    builtin: _Function, replacement: _Function
) -> Callable[[ExitStack], None]:
    """Return a patch that makes the object `builtin` call `replacement` until `undo` closes.

    time-machine patches built-in functions in the same way.
    """
    fields = _get_builtin_fields(builtin)
    definition = _PyMethodDef.from_buffer_copy(_get_method_definition(builtin))
    trampoline = getattr(ctypes.pythonapi, _TRAMPOLINES[definition.ml_flags])
    definition.ml_meth = ctypes.cast(trampoline, ctypes.c_void_p)
    # A built-in is printed and pickled by name only while its `m_self` is a module.
    module_type = type("CallableModule", (ModuleType,), {"__call__": staticmethod(replacement)})
    module = module_type(builtin.__module__ or "builtins")
    leak_reference((definition, module))

    def apply_patch(undo: ExitStack) -> None:
        # One assignment sets both fields, because another thread may call `builtin` at any time.
        undo.callback(fields.__setitem__, slice(None), fields[:])
        fields[:] = [ctypes.addressof(definition), id(module)]

    return apply_patch


def redirect_bound_method(method: _Function, replacement: _Function, undo: ExitStack) -> None:
    """Make the bound built-in `method` call `replacement` until `undo` closes.

    Unlike `create_builtin_redirect`, this supports every calling convention and leaks nothing.
    """

    def call_replacement(*args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    # `vectorcall` depends on the calling convention, so it is copied from a built-in that has the
    # new one.
    _check_field("sorted.ml_flags", _get_method_definition(sorted).ml_flags, _VECTORCALL_FLAGS)
    vectorcall = _get_fields_through_vectorcall(sorted)[-1]
    fields = _get_fields_through_vectorcall(method)
    definition = _get_vectorcall_definition(method.__name__)
    original_fields = fields[:]

    def restore_method(method: _Function) -> None:
        fields[:] = [*original_fields[:2], *fields[2:-1], original_fields[-1]]
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(call_replacement))

    leak_reference(call_replacement)  # `m_self` owns this reference until it is restored.
    undo.callback(restore_method, method)  # The argument keeps `method` alive.
    fields[:] = [ctypes.addressof(definition), id(call_replacement), *fields[2:-1], vectorcall]


@cache
def _get_vectorcall_definition(name: str) -> _PyMethodDef:
    """Return the definition of a method `name` that calls its `m_self` with its arguments."""
    trampoline = getattr(ctypes.pythonapi, _TRAMPOLINES[_VECTORCALL_FLAGS])
    return _PyMethodDef(name.encode(), ctypes.cast(trampoline, ctypes.c_void_p), _VECTORCALL_FLAGS)


def _get_fields_through_vectorcall(builtin: _Function) -> ctypes.Array[ctypes.c_void_p]:
    """Return a writable view of the fields of `builtin` from `m_ml` to `vectorcall`."""
    offset = ctypes.c_ssize_t.from_address(id(type(builtin)) + _TP_VECTORCALL_OFFSET)
    _check_field("PyCFunctionObject.vectorcall", offset.value, _M_ML + 4 * _POINTER_SIZE)
    return (ctypes.c_void_p * 5).from_address(ctypes.addressof(_get_builtin_fields(builtin)))


def _get_builtin_fields(builtin: _Function) -> ctypes.Array[ctypes.c_void_p]:
    """Return a writable view of `m_ml` and `m_self` of `builtin`, after checking the layout."""
    _require_cpython()
    if not isinstance(builtin, BuiltinFunctionType):
        raise TypeError(f"builtin must be a built-in function, got {builtin!r}.")
    fields = (ctypes.c_void_p * 2).from_address(id(builtin) + _M_ML)
    owner: object = builtin.__self__  # None if `m_self` is NULL, as in a function of Cython 0.29.
    _check_field("PyCFunctionObject.m_self", fields[1], None if owner is None else id(owner))
    definition = _PyMethodDef.from_address(fields[0] or 0)
    _check_field("PyMethodDef.ml_name", definition.ml_name, builtin.__name__.encode())
    return fields


def _get_method_definition(builtin: _Function) -> _PyMethodDef:
    return _PyMethodDef.from_address(_get_builtin_fields(builtin)[0] or 0)


def _check_type_layout(cls: type) -> None:
    _require_cpython()
    flags = ctypes.c_ulong.from_address(id(cls) + _TP_FLAGS)
    _check_field("PyTypeObject.tp_flags", flags.value, cls.__flags__)
    # Classes are instances of `type`, so `type` records the offset of their `tp_vectorcall`.
    offset = ctypes.c_ssize_t.from_address(id(type) + _TP_VECTORCALL_OFFSET)
    _check_field("PyTypeObject.tp_vectorcall_offset", offset.value, _TP_VECTORCALL)


def _check_field(field_name: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise UnsupportedInterpreterError(
            f"Python {platform.python_version()} has an unknown object layout: {field_name} is "
            f"{actual!r}, expected {expected!r}. retrylab supports CPython 3.11 to 3.14."
        )


def _require_cpython() -> None:
    """Raise `UnsupportedInterpreterError` unless this is CPython, where `id()` is an address."""
    if sys.implementation.name != "cpython":
        raise UnsupportedInterpreterError(
            f"retrylab requires CPython, but this interpreter is {sys.implementation.name!r}."
        )
