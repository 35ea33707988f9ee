"""Tests of `core.cpython`. They use only the standard library's types and functions."""

import collections
import ctypes
import math
import sys
from contextlib import ExitStack

import pytest

from retrylab.core import cpython


def test_allow_type_mutation_permits_setattr_only_inside_the_block():
    with cpython.allow_type_mutation(collections.deque):
        collections.deque.marker = 1
        assert collections.deque().marker == 1
        del collections.deque.marker
    with pytest.raises(TypeError, match="immutable"):
        collections.deque.marker = 1


def test_disable_vectorcall_clears_the_slot_until_undo_closes():
    slot = ctypes.c_void_p.from_address(id(enumerate) + cpython._TP_VECTORCALL)
    original_address = slot.value
    assert original_address is not None
    with ExitStack() as undo:
        cpython.disable_vectorcall(enumerate, undo)
        assert slot.value is None
        assert list(enumerate("a")) == [(0, "a")]
    assert slot.value == original_address


def test_builtin_redirect_affects_existing_references_but_not_copies():
    reference = math.erf
    copy = cpython.copy_builtin(math.erf)
    with ExitStack() as undo:
        cpython.create_builtin_redirect(math.erf, lambda value: "redirected")(undo)
        assert (reference(0), copy(0)) == ("redirected", 0)
    assert reference(0) == 0


@pytest.mark.parametrize("offset_name", ["_TP_FLAGS", "_TP_VECTORCALL", "_TP_VECTORCALL_OFFSET"])
def test_type_patching_raises_before_writing_if_the_layout_is_unknown(offset_name, monkeypatch):
    monkeypatch.setattr(cpython, offset_name, getattr(cpython, offset_name) - cpython._POINTER_SIZE)
    expected_error = cpython.UnsupportedInterpreterError
    with pytest.raises(expected_error, match="unknown object layout: PyTypeObject"):
        cpython.allow_type_mutation(collections.deque).__enter__()
    with pytest.raises(expected_error, match="supports CPython 3.11 to 3.14"):
        cpython.disable_vectorcall(collections.deque, ExitStack())
    assert cpython.is_immutable_type(collections.deque)


def test_builtin_redirect_raises_if_the_layout_is_unknown(monkeypatch):
    monkeypatch.setattr(cpython, "_M_ML", cpython._M_ML + cpython._POINTER_SIZE)
    with pytest.raises(cpython.UnsupportedInterpreterError, match="PyCFunctionObject.m_self"):
        cpython.create_builtin_redirect(math.erf, print)


def test_builtin_redirect_raises_on_another_python_implementation(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys.implementation, "name", "pypy")
        with pytest.raises(cpython.UnsupportedInterpreterError, match="requires CPython.*'pypy'"):
            cpython.create_builtin_redirect(math.erf, print)
