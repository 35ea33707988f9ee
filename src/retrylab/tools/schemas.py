"""Convert and enforce OpenAPI schemas. An unsupported keyword raises an error that names it."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from retrylab.tools.formats import FORMAT_CHECKER, compile_pattern, matches_pattern
from retrylab.tools.scopes import Scope, ScopeResolver, get_alternatives, resolve_pointer
from retrylab.tools.validation import SCHEMA_VALIDATOR, ValueValidator

__all__: list[str] = []

# Keywords whose value is a schema, a list of schemas, or a mapping to schemas.
_SCHEMA_KEYWORDS = {
    "items",
    "contains",
    "additionalProperties",
    "propertyNames",
    "not",
    "if",
    "then",
    "else",
}
_SCHEMA_KEYWORDS |= {"unevaluatedItems", "unevaluatedProperties"}
_SCHEMA_LIST_KEYWORDS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas"}
_VALIDATION_KEYWORDS = {*Draft202012Validator.VALIDATORS, "minContains", "maxContains"} - {
    "$dynamicRef"
}
# Annotations describe a value without constraining it.
_RETAINED_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated"}
_DROPPED_ANNOTATIONS = {"example", "externalDocs", "xml", "discriminator", "$comment", "$defs"}
_DROPPED_ANNOTATIONS |= {"readOnly", "writeOnly", "nullable"}
_KNOWN_KEYWORDS = _RETAINED_ANNOTATIONS | _VALIDATION_KEYWORDS | _SCHEMA_KEYWORDS


class SchemaConverter:
    """A converter from one request's or response's schemas to JSON Schema 2020-12."""

    def __init__(self, spec: Mapping[str, Any], ignore: Collection[str], *, request: bool) -> None:
        self._spec, self._ignore, self._is_request = spec, ignore, request
        self._scopes = ScopeResolver(spec, ignore, request=request)
        self._pending_defs: list[tuple[str, Any, Scope]] = []
        self._has_pattern_properties = False
        self._refs: dict[tuple[str, str], str] = {}
        self.defs: dict[str, Any] = {}
        """The converted schemas that are referenced as `#/$defs/NAME`."""

    def convert_schema(self, schema: Any) -> Any:
        """Return `schema` as JSON Schema 2020-12.

        Raises `ValueError` if it is invalid, or if `validate_value` could not enforce it.
        """
        new_defs = {}
        try:
            converted = self._convert_schema_in_scope(schema, ())
            while self._pending_defs:  # A worklist, so a long chain of references needs no stack.
                name, target, outer_scope = self._pending_defs.pop()
                new_defs[name] = self._convert_schema_in_scope(target, outer_scope)
        except RecursionError:
            raise ValueError(
                "schema exceeds the recursion limit: it has a circular definition or is nested "
                "too deeply"
            ) from None
        self.defs.update(new_defs)
        error = next(SCHEMA_VALIDATOR.iter_errors({"allOf": [converted], "$defs": new_defs}), None)
        if error:
            raise ValueError(f"schema is invalid JSON Schema: {error.message}")
        for subschema in (converted, *new_defs.values()):
            # The traversal raises on a circular definition.
            list(self.iter_subschemas(subschema, conditional=True))
        return converted

    def validate_value(self, schema: Any, value: Any) -> None:
        """Raise `ValueError` unless `value` is JSON data that matches the converted `schema`."""
        try:
            json.dumps(value, allow_nan=False)  # NaN would pass every bound.
        except TypeError as error:
            raise ValueError(str(error)) from None
        root = {"allOf": [schema], "$defs": self.defs}
        if self._has_pattern_properties:
            root = _resolve_pattern_properties(root, set(_iter_property_names(value)))
        validator = ValueValidator(root, format_checker=FORMAT_CHECKER)
        best_error = best_match(validator.iter_errors(value))
        if best_error:
            location = ".".join(map(str, best_error.absolute_path))
            raise ValueError(
                f"{location}: {best_error.message}" if location else best_error.message
            )

    def iter_subschemas(
        self, schema: Any, *, conditional: bool = False, visited_refs: tuple[str, ...] = ()
    ) -> Iterator[dict[str, Any]]:
        """Yield `schema` and the subschemas that always apply to the same value.

        If `conditional`, also yield those that apply under a condition, such as `anyOf` branches.
        """
        if not isinstance(schema, dict):
            return
        yield schema
        if ref := schema.get("$ref"):
            if ref in visited_refs:
                raise ValueError(f"$ref {ref!r} has a circular definition")
            target = self.defs[ref.removeprefix("#/$defs/")]
            yield from self.iter_subschemas(
                target, conditional=conditional, visited_refs=(*visited_refs, ref)
            )
        subschemas = [*schema.get("allOf", ())]
        if conditional:
            subschemas += [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
            subschemas += [schema.get("if"), schema.get("then"), schema.get("else")]
            subschemas += schema.get("dependentSchemas", {}).values()
        for subschema in subschemas:
            yield from self.iter_subschemas(
                subschema, conditional=conditional, visited_refs=visited_refs
            )

    def _convert_schema_in_scope(self, schema: Any, outer_scope: Scope) -> Any:
        """Convert `schema`, given `outer_scope`, the other schemas that apply to the same value."""
        return self._convert_schema(schema, [*outer_scope, *self._scopes.expand_schema(schema)])

    def _convert_schema(self, schema: Any, scope: Scope) -> Any:
        """Convert `schema`, a member of `scope`, to JSON Schema 2020-12."""
        if not isinstance(schema, Mapping):
            return schema
        schema = self._scopes.drop_ignored_siblings(schema)
        converted: dict[str, Any] = {}
        for keyword, value in schema.items():
            rule = f"format: {value}" if keyword == "format" else keyword
            if keyword in _DROPPED_ANNOTATIONS or keyword.startswith("x-") or rule in self._ignore:
                continue
            is_known = keyword in _KNOWN_KEYWORDS
            if not is_known or (keyword == "format" and value not in FORMAT_CHECKER.checkers):
                raise ValueError(
                    f"schema constraint {rule!r} cannot be enforced. To skip it, add it to `ignore`"
                )
            converted[keyword] = self._convert_keyword(keyword, value, scope)
        self._relax_required_properties(converted, scope)
        # Convert OpenAPI 3.0's `nullable` and boolean exclusive bounds.
        if schema.get("nullable") and isinstance(converted.get("type"), str):
            converted["type"] = [converted["type"], "null"]
        for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
            if isinstance(converted.get(exclusive), bool):
                is_exclusive = converted.pop(exclusive)
                if is_exclusive and bound in converted:
                    converted[exclusive] = converted.pop(bound)
        return converted

    def _convert_keyword(self, keyword: str, value: Any, scope: Scope) -> Any:
        match keyword:
            case "$ref":
                return self._convert_ref(value, scope)
            case "allOf":
                return [self._convert_schema(subschema, scope) for subschema in value]
            case "anyOf" | "oneOf":
                return [self._convert_branch(branch, value, scope) for branch in value]
            case "then" | "else":
                return self._convert_schema_in_scope(value, scope)
            case "dependentSchemas":
                return {
                    name: self._convert_schema_in_scope(subschema, scope)
                    for name, subschema in value.items()
                }
            case "properties":
                return {name: self._convert_property(name, value[name], scope) for name in value}
            case "items" | "additionalProperties":
                item_scope = [
                    subschema
                    for part in scope
                    for subschema in self._scopes.expand_schema(part.get(keyword))
                ]
                return self._convert_schema(value, item_scope)
            case "pattern":
                compile_pattern(value)
            case "patternProperties":
                self._has_pattern_properties = True
        if keyword in _SCHEMA_KEYWORDS:
            return self._convert_schema_in_scope(value, ())
        if keyword in _SCHEMA_LIST_KEYWORDS:
            return [self._convert_schema_in_scope(subschema, ()) for subschema in value]
        if keyword in _SCHEMA_MAP_KEYWORDS:
            return {
                name: self._convert_schema_in_scope(subschema, ())
                for name, subschema in value.items()
            }
        return value

    def _convert_property(self, name: str, schema: Any, scope: Scope) -> Any:
        property_scope = self._scopes.get_property_scope(name, scope)
        if self._is_request and self._scopes.is_value_excluded(property_scope):
            return False
        return self._convert_schema(schema, property_scope)

    def _convert_branch(self, branch: Any, branches: list[Any], scope: Scope) -> Any:
        """Convert `branch` within `scope`, excluding the other `branches` from its scope."""
        outer_scope = [
            {keyword: value for keyword, value in part.items() if value is not branches}
            for part in scope
        ]
        converted = self._convert_schema_in_scope(branch, outer_scope)
        if converted == {"required": []}:
            # The branch requires only excluded properties, so after relaxing it would match every
            # value.
            return self._convert_schema_in_scope(branch, ())
        return converted

    def _convert_ref(self, ref: str, scope: Scope) -> str:
        """Return the `$defs` reference for `ref`, and queue its target for conversion.

        A target is converted once for each scope that could change its required properties.
        """
        target = resolve_pointer(self._spec, ref)
        target_scope = self._scopes.expand_schema(target)
        target_names = self._scopes.get_member_names(target_scope)
        outer_scope = []
        for part in scope:
            # Another schema's `required` cannot exclude a property, so it needs no new definition.
            declarations = {
                keyword: value for keyword, value in part.items() if keyword != "required"
            }
            if part not in target_scope and target_names & self._scopes.get_member_names(
                [declarations]
            ):
                outer_scope.append(part)
        cache_key = ref, repr(sorted(set(map(repr, outer_scope))))
        if cache_key not in self._refs:
            name = re.sub(r"\W", "_", f"{ref.rpartition('/')[2]}_{len(self._refs)}")
            self._refs[cache_key] = name
            self._pending_defs.append((name, target, outer_scope))
        return f"#/$defs/{self._refs[cache_key]}"

    def _relax_required_properties(self, converted: dict[str, Any], scope: Scope) -> None:
        """Remove the properties that `scope` excludes from the requirements of `converted`.

        A request excludes readOnly properties, and a response excludes writeOnly properties.
        """

        def drop_excluded_names(names: list[str]) -> list[str]:
            return [name for name in names if not self._scopes.excludes_property(name, scope)]

        if "dependentRequired" in converted:
            dependencies = converted["dependentRequired"].items()
            converted["dependentRequired"] = {
                key: drop_excluded_names(names) for key, names in dependencies
            }
        if not isinstance(converted.get("required"), list):
            return
        names = drop_excluded_names(converted["required"])
        converted["required"] = []
        for name in names:
            exempt_branches = [
                self._convert_branch(branch, branches, scope)
                for branches in get_alternatives(scope)
                for branch in branches
                if self._scopes.excludes_property(name, self._scopes.expand_schema(branch))
            ]
            if exempt_branches:
                condition = {"anyOf": [{"required": [name]}, *exempt_branches]}
                converted.setdefault("allOf", []).append(condition)
            else:
                converted["required"].append(name)


class _ResolvedPattern(str):
    """A Python pattern that matches exactly those of `names` that an ECMA-262 pattern matches."""

    source: str

    def __new__(cls, source: str, names: set[str]) -> "_ResolvedPattern":
        matches = [re.escape(name) for name in names if matches_pattern(source, name)]
        # The first alternative never matches, and keeps two patterns' dictionary keys distinct.
        alternatives = "|".join([f"(?!){re.escape(source)}", *matches])
        pattern = super().__new__(cls, rf"\A(?:{alternatives})\Z")
        pattern.source = source
        return pattern

    def __repr__(self) -> str:
        return repr(self.source)  # jsonschema quotes the pattern in its error message.


def _resolve_pattern_properties(schema: Any, names: set[str]) -> Any:
    """Copy `schema` with each key of `patternProperties` resolved against `names`.

    jsonschema matches those keys with Python's `re` in three keywords, and has no hook for it.
    """
    if not isinstance(schema, dict):
        return schema
    resolved = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMA_KEYWORDS:
            resolved[keyword] = _resolve_pattern_properties(value, names)
        elif keyword in _SCHEMA_LIST_KEYWORDS:
            resolved[keyword] = [
                _resolve_pattern_properties(subschema, names) for subschema in value
            ]
        elif keyword in _SCHEMA_MAP_KEYWORDS or keyword == "$defs":
            resolved[keyword] = {
                key: _resolve_pattern_properties(value[key], names) for key in value
            }
    if "patternProperties" in resolved:
        entries = resolved["patternProperties"].items()
        resolved["patternProperties"] = {
            _ResolvedPattern(key, names): subschema for key, subschema in entries
        }
    return resolved


def _iter_property_names(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from map(str, value)
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _iter_property_names(item)
