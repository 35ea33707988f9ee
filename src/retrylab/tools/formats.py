"""JSON Schema string validation: ECMA-262 patterns and `format` values."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker
from regress import Regex, RegressError

__all__: list[str] = []

_LIBRARY_FORMATS = Draft202012Validator.FORMAT_CHECKER
_ECMA_ESCAPE_LETTERS = "bBcdDfknrsStuvwWx"

# RFC 5321, section 4.1.2. RFC 6531 adds non-ASCII characters, which only idn-email accepts.
_NON_ASCII = r"[^\x00-\x7f]"
_ATOM = rf"(?:[A-Za-z0-9!#$%&'*+/=?^_`{{|}}~-]|{_NON_ASCII})+"
_QUOTED_STRING = rf'"(?:[ !#-\[\]-~]|\\[ -~]|{_NON_ASCII})*"'
_LOCAL_PART = rf"{_ATOM}(?:\.{_ATOM})*|{_QUOTED_STRING}"
_DOMAIN_LABEL = rf"(?!-)(?:[A-Za-z0-9-]|{_NON_ASCII}){{1,63}}(?<!-)"
_UUID = r"[0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}"

# jsonschema checks these with Python patterns, where `$` matches before a trailing newline and
# `\d` matches any Unicode digit. None of them allows a space, a control character or non-ASCII.
_ASCII_FORMATS = {"date", "date-time", "duration", "hostname", "time", "uri", "uri-reference"}


@lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> Regex:
    """Compile the ECMA-262 `pattern`, or raise `ValueError` if it is invalid.

    JSON Schema 2020-12 recommends Unicode mode. OpenAPI 3.0 cites ECMA-262 5.1, which has no such
    mode and accepts more syntax, such as `\\-` and `[\\w-.]`.
    """
    try:
        return Regex(pattern, "u")
    except RegressError:
        pass
    # Outside Unicode mode, another dialect's `\A`, `\Z` or `\p` would match a literal letter.
    for letter in re.findall(r"\\(?:([A-Za-z])|.)", pattern):
        if letter not in _ECMA_ESCAPE_LETTERS:
            raise ValueError(f"pattern {pattern!r} is not valid ECMA-262: unsupported \\{letter}")
    try:
        return Regex(pattern)
    except RegressError as error:
        raise ValueError(f"pattern {pattern!r} is not valid ECMA-262: {error}") from None


def matches_pattern(pattern: str, text: str) -> bool:
    """Return whether the ECMA-262 `pattern` matches anywhere in `text`."""
    return compile_pattern(pattern).find(text) is not None


def _is_idn_email(text: str) -> bool:
    local_part, _, domain = text.rpartition("@")
    if not text.isprintable() or not re.fullmatch(_LOCAL_PART, local_part):
        return False
    if domain.startswith("[IPv6:") and domain.endswith("]"):
        return bool(_LIBRARY_FORMATS.conforms(domain[len("[IPv6:") : -1], "ipv6"))
    if domain.startswith("[") and domain.endswith("]"):
        return bool(_LIBRARY_FORMATS.conforms(domain[1:-1], "ipv4"))
    return all(re.fullmatch(_DOMAIN_LABEL, label) for label in domain.split("."))


def _matches_ascii_format(name: str, text: str) -> bool:
    return bool(re.fullmatch("[!-~]*", text) and _LIBRARY_FORMATS.conforms(text, name))


def _check_string_value(check: Callable[[str], object], value: Any) -> bool:
    return not isinstance(value, str) or bool(check(value))


def _fits_signed_integer(bit_count: int, value: Any) -> bool:
    limit: int = 2 ** (bit_count - 1)
    return type(value) not in (int, float) or -limit <= value < limit


def _create_format_checker() -> Any:
    string_checks: dict[str, Callable[[str], object]] = {
        "email": lambda text: text.isascii() and _is_idn_email(text),
        "idn-email": _is_idn_email,
        "regex": compile_pattern,
        "uuid": re.compile(_UUID).fullmatch,
    }
    for name in _ASCII_FORMATS & _LIBRARY_FORMATS.checkers.keys():
        string_checks[name] = partial(_matches_ascii_format, name)
    checker = FormatChecker(())
    checker.checkers.update(_LIBRARY_FORMATS.checkers)
    for name, check in string_checks.items():
        checker.checks(name, raises=ValueError)(partial(_check_string_value, check))
    for name in ("float", "double", "password"):
        checker.checks(name)(lambda value: True)
    for bit_count in (32, 64):
        checker.checks(f"int{bit_count}")(partial(_fits_signed_integer, bit_count))
    return checker


FORMAT_CHECKER = _create_format_checker()
