"""Transfer of values, exceptions and module locations between processes."""

from __future__ import annotations

import importlib.util
import io
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import FunctionType
from typing import Any, NamedTuple, cast

import cloudpickle  # type: ignore[import-untyped]

from retrylab.core.execution.remote_frames import PackedFrames, pack_frames, unpack_traceback
from retrylab.core.execution.user_modules import get_user_modules

ModuleLocations = dict[str, tuple[str | None, list[str] | None]]
"""Maps the name of each module to its file and its package directories."""


def locate_user_modules() -> ModuleLocations:
    """Return the file and package directories of each user module, by module name.

    `sys.path` is not sufficient: pytest, for example, imports modules from outside it.
    """
    locations: ModuleLocations = {}
    for name, module in get_user_modules(sys.modules).items():
        namespace = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
        file = namespace.get("__file__")
        if name != "__main__" and isinstance(file, str) and file.endswith(".py"):
            directories = namespace.get("__path__")
            locations[name] = (file, None if directories is None else list(directories))
    for name in list(locations):
        package = name
        while package := package.rpartition(".")[0]:
            package_path = getattr(sys.modules.get(package), "__path__", [])
            locations.setdefault(package, (None, list(package_path)))
    return locations


def install_module_locations(search_path: list[str], locations: ModuleLocations) -> None:
    """Make imports find the modules of another process, given its `search_path` and `locations`."""
    sys.path[:] = dict.fromkeys([*search_path, *sys.path])
    other_finders = [finder for finder in sys.meta_path if type(finder) is not _ModuleFinder]
    sys.meta_path[:] = [_ModuleFinder(locations), *other_finders]


class _ModuleFinder:
    def __init__(self, locations: ModuleLocations) -> None:
        self._locations = locations

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self._locations:
            return None
        file, directories = self._locations[name]
        if file and not os.path.exists(file):
            # On another machine, the module may be installed at a different path.
            return None
        spec = importlib.util.spec_from_file_location(name, file) if file else None
        spec = spec or ModuleSpec(name, None)
        spec.submodule_search_locations = directories
        return spec


def pickle_user_modules_by_value() -> None:
    """Make `pack_fields` include the code of the user's classes and functions.

    The receiver then does not import the user's modules, which would run their top-level code.
    """
    _ValuePickler.includes_user_code = True


class _ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    includes_user_code = False

    def reducer_override(self, value: Any) -> Any:
        if self.includes_user_code and isinstance(value, type | FunctionType):
            for module in get_user_modules([value.__module__]).values():
                cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(value)


def _serialize_value(value: object) -> bytes:
    buffer = io.BytesIO()
    _ValuePickler(buffer).dump(value)
    return buffer.getvalue()


class _ImportFreeUnpickler(pickle.Unpickler):
    """An unpickler that finds classes and functions only in modules that are already imported."""

    def find_class(self, module: str, name: str) -> Any:
        if module not in sys.modules:
            raise pickle.UnpicklingError(f"The module {module!r} has not been imported.")
        return super().find_class(module, name)


class PackedValue(NamedTuple):
    """The serializations of one value, in order of preference. A failed serialization is empty."""

    by_reference: bytes
    """A pickle that names its classes, so that `==` and `except` match those of the receiver."""
    by_value: bytes
    """A pickle that includes the classes which the receiver cannot or must not import."""
    text: str


def _pack_value(value: object) -> PackedValue:
    def try_serialize(serialize: Callable[[object], bytes]) -> bytes:
        with suppress(Exception):
            return serialize(value)
        return b""

    return PackedValue(try_serialize(pickle.dumps), try_serialize(_serialize_value), repr(value))


def _unpack_value(packed: PackedValue) -> Any:
    with suppress(Exception):
        return _ImportFreeUnpickler(io.BytesIO(packed.by_reference)).load()
    with suppress(Exception):
        return pickle.loads(packed.by_value)
    return packed.text


def pack_fields(fields: dict[str, Any]) -> dict[str, PackedValue]:
    return {name: _pack_value(value) for name, value in fields.items()}


def unpack_fields(packed: dict[str, PackedValue]) -> dict[str, Any]:
    """Deserialize `packed`, a result of `pack_fields`. An unpicklable value becomes its repr."""
    return {name: _unpack_value(value) for name, value in packed.items()}


class PackedError(NamedTuple):
    """A serialized exception, and its separately serialized fields for reconstructing it."""

    error: PackedValue
    error_class: PackedValue
    args: PackedValue
    attributes: dict[str, PackedValue]
    message: str
    members: list[PackedError]
    """The exceptions of a group."""
    cause: PackedError | None
    context: PackedError | None
    suppress_context: bool
    frames: PackedFrames


def pack_error(error: BaseException, ancestor_ids: frozenset[int] = frozenset()) -> PackedError:
    """Serialize `error` with its attributes, its cause or context, and any grouped exceptions.

    A cause or context in `ancestor_ids` is omitted, because `raise error from error` is a cycle.
    """
    ancestor_ids |= {id(error)}

    def pack_linked_error(linked: BaseException | None) -> PackedError | None:
        if linked is None or id(linked) in ancestor_ids:
            return None
        return pack_error(linked, ancestor_ids)

    message, members = str(error), []
    if isinstance(error, BaseExceptionGroup):
        message = error.message
        members = [pack_error(member, ancestor_ids) for member in error.exceptions]
    cause = pack_linked_error(error.__cause__)
    return PackedError(
        error=_pack_value(error),
        error_class=_pack_value(type(error)),
        args=_pack_value(error.args),
        attributes=pack_fields(vars(error)),
        message=message,
        members=members,
        cause=cause,
        context=None if cause else pack_linked_error(error.__context__),
        suppress_context=error.__suppress_context__,
        frames=pack_frames(traceback.walk_tb(error.__traceback__)),
    )


def _create_error(packed: PackedError, attributes: dict[str, Any]) -> BaseException:
    """Return an exception with the class and the message in `packed`, given its `attributes`.

    Unpickling calls the constructor with `args`, which fails for httpx's exceptions, among others.
    So it is used only for a class whose state is not in `args`, such as `OSError` with a filename.
    """
    if packed.members:
        return BaseExceptionGroup(packed.message, list(map(unpack_error, packed.members)))
    error_class, args = _unpack_value(packed.error_class), _unpack_value(packed.args)
    error: BaseException = RuntimeError(f"{packed.error_class.text}: {packed.message}")
    with suppress(Exception):
        error = cast(BaseException, error_class.__new__(error_class, *args))
        error.args = args if isinstance(args, tuple) else (packed.message,)
        vars(error).update(attributes)  # A `__str__` method may read them.
        if str(error) == packed.message:
            return error
    unpickled = _unpack_value(packed.error)
    if isinstance(unpickled, BaseException) and str(unpickled) == packed.message:
        return unpickled
    return error


def unpack_error(packed: PackedError) -> BaseException:
    attributes = unpack_fields(packed.attributes)
    error = _create_error(packed, attributes)
    vars(error).update(attributes)
    error.__cause__ = unpack_error(packed.cause) if packed.cause else None
    error.__context__ = unpack_error(packed.context) if packed.context else None
    error.__suppress_context__ = packed.suppress_context
    return error.with_traceback(unpack_traceback(packed.frames))
