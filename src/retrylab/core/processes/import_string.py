"""Parsing of import strings such as "shop.main:app", and of the environment of a process."""

from __future__ import annotations

import ast
import os
from collections.abc import Mapping
from typing import Any

Env = Mapping[str, str | os.PathLike[str]]


class ImportString:
    """A parsed "module:attribute" string, optionally followed by literal call arguments."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.module, _, expression = text.partition(":")
        self.arguments: tuple[list[Any], dict[str, Any]] | None = None
        self.attribute, parenthesis, _ = expression.partition("(")
        if not all(map(str.isidentifier, f"{self.module}.{self.attribute}".split("."))) or (
            self.module.endswith(".py")
        ):
            raise ValueError(
                f'{text!r} is not an import string. Write "module:name", with dots for packages '
                'and no ".py", as in "shop.main:app" or "shop:create_app()".'
            )
        if self.module == "__main__":
            raise ValueError(
                f"{text!r} would run the current script or notebook again. Move the code to a "
                "separate module."
            )
        if parenthesis:
            self.arguments = _parse_literal_arguments(text, expression)


def _parse_literal_arguments(text: str, call: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        match ast.parse(call, mode="eval").body:
            case ast.Call(ast.Name() | ast.Attribute(), args, keywords) if all(
                keyword.arg for keyword in keywords
            ):
                named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
                return list(map(ast.literal_eval, args)), named
    except (SyntaxError, ValueError):
        pass
    raise ValueError(f"The arguments in {text!r} must be literals, as in create_app('test').")


def validate_env(env: Env | None) -> dict[str, str]:
    """Return `env` as a dict of strings, or raise `TypeError` or `ValueError`."""
    if not isinstance(env, Mapping | None):
        raise TypeError(f"env must be a dict of names and values, got a {type(env).__name__}.")
    checked = {}
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not isinstance(value, str | os.PathLike):
            raise TypeError(
                f"env names and values must be strings, but {name!r} has a value of type "
                f"{type(value).__name__}."
            )
        checked[name] = os.fspath(value)
        if not name or "=" in name or "\0" in name + checked[name]:
            raise ValueError(
                f"env entry {name!r} is invalid: a name must be non-empty and contain no '=', "
                "and neither a name nor a value may contain a null character."
            )
    return checked
