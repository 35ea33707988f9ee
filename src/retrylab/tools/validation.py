"""JSON Schema 2020-12 validators for values and for schemas."""

import json
from collections.abc import Hashable, Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema_specifications import REGISTRY

from retrylab.tools.formats import FORMAT_CHECKER, matches_pattern

__all__: list[str] = []


def _validate_multiple_of(
    validator: Any, step: float, value: Any, schema: Any
) -> Iterator[Exception]:
    # jsonschema uses float division, which rejects 19.99 as a multiple of 0.01.
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _validate_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    if isinstance(value, str) and not matches_pattern(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _validate_unique_items(
    validator: Any, is_required: bool, value: Any, schema: Any
) -> Iterator[Exception]:
    # jsonschema compares every pair of objects, which takes seconds for a thousand items.
    is_checked = is_required and validator.is_type(value, "array")
    if is_checked and len(set(map(_convert_to_hashable, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _convert_to_hashable(value: Any) -> Hashable:
    """Return a key for `value` with JSON equality: 1 equals 1.0, and differs from true."""
    if isinstance(value, dict):
        return frozenset((name, _convert_to_hashable(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return "array", *map(_convert_to_hashable, value)
    return isinstance(value, bool), value


def _flatten_metaschema() -> dict[str, Any]:
    """Return the vocabularies of the 2020-12 metaschema, merged into one schema.

    The original resolves seven references for every subschema, which dominates validation time.
    """
    metaschema: dict[str, Any] = {"type": ["object", "boolean"], "properties": {}, "$defs": {}}
    for reference in Draft202012Validator.META_SCHEMA["allOf"]:
        uri = f"https://json-schema.org/draft/2020-12/{reference['$ref']}"
        text = json.dumps(REGISTRY.contents(uri))
        vocabulary = json.loads(text.replace('"$dynamicRef": "#meta"', '"$ref": "#"'))
        metaschema["properties"] |= vocabulary["properties"]
        metaschema["$defs"] |= vocabulary.get("$defs", {})
    return metaschema


ValueValidator = validators.extend(
    Draft202012Validator,
    {
        "multipleOf": _validate_multiple_of,
        "pattern": _validate_pattern,
        "uniqueItems": _validate_unique_items,
    },
)
SCHEMA_VALIDATOR = Draft202012Validator(_flatten_metaschema(), format_checker=FORMAT_CHECKER)
