"""Make fakeredis's Lua environment match that of Redis."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from fakeredis._helpers import SimpleError
from fakeredis.commands_mixins._lua_functions import FunctionsEngine
from fakeredis.commands_mixins.scripting_mixin import (
    LUA_MODULE,
    _cjson_python_to_lua,
    _lua_cjson_null,
    _lua_redis_log,
)

_SETUP_SCRIPT = """
local encode, decode, sha1hex, error_to_text, report_unsupported = ...
cjson.encode, cjson.decode, redis.sha1hex = encode, decode, sha1hex
redis.replicate_commands = function() return true end

-- The C random generator would otherwise keep its state from the previous schedule.
math.randomseed(0)

-- A script that catches a command's error expects text, and would get a Python exception.
local function convert_error(ok, first, ...)
    if not ok and type(first) == 'userdata' then first = error_to_text(first) end
    return ok, first, ...
end
local lua_pcall = pcall
pcall = function(...) return convert_error(lua_pcall(...)) end

-- Redis does not provide these, and some can access the host. lupa needs `debug` to be defined.
os, io, package, require, module, dofile, loadfile, print, python = nil
debug = false

-- Reading an undefined global raises an error instead of returning nil.
local missing = {bit = true, struct = true, cmsgpack = true}
setmetatable(_G, {__index = function(_, name)
    if missing[name] then report_unsupported(name) end
    error("Script attempted to access nonexistent global variable '" .. name .. "'", 2)
end})
"""


def patch_runtime(runtime: Any, report_unsupported: Callable[[str], object]) -> None:
    """Install Redis's globals and cjson behaviour in the Lua `runtime`.

    `report_unsupported(description)` is called when a script uses a library that Redis provides and
    fakeredis does not.
    """

    runtime.execute(
        _SETUP_SCRIPT,
        lambda value: _encode_json(value).encode("latin-1"),
        partial(_decode_json, runtime),
        lambda text: hashlib.sha1(_convert_to_string(text).encode("latin-1")).hexdigest().encode(),
        lambda error: str(getattr(error, "value", error)).encode(),
        lambda name: report_unsupported(f"Lua's {name.decode()} library"),
    )


def create_functions_engine(server: Any) -> FunctionsEngine:
    """Return an engine for FCALL that uses the corrected cjson functions."""
    return FunctionsEngine(
        LUA_MODULE,
        server.server_type,
        server.version,
        _lua_redis_log,
        lambda runtime, expected_globals, value: _encode_json(value).encode("latin-1"),
        lambda runtime, expected_globals, text: _decode_json(runtime, text),
        _lua_cjson_null,
    )


def _decode_json(runtime: Any, text: bytes) -> Any:
    try:
        value = _cjson_python_to_lua(json.loads(text, parse_int=float))
    except (TypeError, ValueError) as error:
        raise SimpleError(f"ERR cjson.decode: {error}") from None
    is_table = isinstance(value, dict | list)
    return runtime.table_from(value, recursive=True) if is_table else value


def _convert_to_string(value: bytes | float) -> str:
    """Return Lua's `tostring(value)`, with one character per byte."""
    return value.decode("latin-1") if isinstance(value, bytes) else f"{value:.14g}"


def _encode_json(value: Any) -> str:
    """Encode the Lua `value` as JSON, as Redis's cjson library does.

    Unlike Python's `json`, cjson keeps only 14 significant digits and encodes an empty list as
    `{}`. Without that, a script that corrupts the record it rewrites would go undetected.
    """
    if value is None or value is _lua_cjson_null:
        return "null"
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float) and math.isfinite(value):
        return _convert_to_string(value)
    if isinstance(value, bytes):
        quoted = json.dumps(_convert_to_string(value), ensure_ascii=False)
        return quoted.replace("/", "\\/").replace("\x7f", "\\u007f")
    if LUA_MODULE.lua_type(value) != "table":
        raise SimpleError(f"ERR Cannot serialise {value}")
    table = dict(value.items())
    if table and all(type(key) is int and key > 0 for key in table):
        if max(table) > max(10, 2 * len(table)):
            raise SimpleError("ERR Cannot serialise table: excessively sparse array")
        return (
            "[" + ",".join(_encode_json(table.get(index + 1)) for index in range(max(table))) + "]"
        )
    fields = (
        f"{_encode_json(_convert_to_string(key).encode('latin-1'))}:{_encode_json(table[key])}"
        for key in table
    )
    return "{" + ",".join(fields) + "}"
