"""Defer the construction of jsonschema's IRI parser until an IRI is validated.

jsonschema imports rfc3987-syntax if it is installed, as it is with JupyterLab. That package builds
dozens of parsers on import, which takes over a second.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

_PARSER_MODULE = "rfc3987_syntax"


def import_jsonschema() -> None:
    """Import jsonschema with a stub for its IRI parser. The stub calls the real parser."""
    if _PARSER_MODULE in sys.modules or not find_spec(_PARSER_MODULE):
        return
    stub = ModuleType(_PARSER_MODULE)
    vars(stub)["is_valid_syntax"] = _is_valid_syntax
    sys.modules[_PARSER_MODULE] = stub
    try:
        import_module("jsonschema")
    finally:
        del sys.modules[_PARSER_MODULE]


def _is_valid_syntax(term: str, value: str) -> bool:
    return bool(import_module(_PARSER_MODULE).is_valid_syntax(term, value))
