"""Find the schemas of an OpenAPI document that apply to one value.

`readOnly` and `writeOnly` change the meaning of `required`, and may be in another schema than
`required` when schemas are combined with `$ref`, `allOf`, `anyOf` or `oneOf`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

__all__: list[str] = []

Scope = Sequence[Mapping[str, Any]]
"""The unconverted schemas that all apply to one value."""


def is_openapi_3_0(spec: Mapping[str, Any]) -> bool:
    return str(spec.get("openapi")).startswith("3.0")


def resolve_pointer(spec: Mapping[str, Any], ref: str) -> Any:
    """Return the node of `spec` that `ref` points to. External documents are never fetched."""
    if not ref.startswith("#/"):
        raise ValueError(f"$ref must start with '#/', got {ref!r}, which is outside the document")
    node: Any = spec
    try:
        for part in unquote(ref).split("/")[1:]:
            name = part.replace("~1", "/").replace("~0", "~")
            node = node[int(name) if isinstance(node, list) else name]
    except (LookupError, TypeError, ValueError):
        raise ValueError(
            f"$ref {ref!r} does not resolve to a node of the OpenAPI document"
        ) from None
    return node


class ScopeResolver:
    """A resolver of schema scopes and of the properties excluded from a request or response."""

    def __init__(self, spec: Mapping[str, Any], ignore: Collection[str], *, request: bool) -> None:
        self._spec = spec
        self._ignore = ignore
        self._exclusion_keyword = "readOnly" if request else "writeOnly"

    def excludes_property(self, name: str, scope: Scope) -> bool:
        """Return whether `scope` excludes the property `name` in every branch."""
        if self.is_value_excluded(self.get_property_scope(name, scope)):
            return True
        return any(
            all(self.excludes_property(name, self.expand_schema(branch)) for branch in branches)
            for branches in get_alternatives(scope)
        )

    def is_value_excluded(self, scope: Scope) -> bool:
        """Return whether `scope` marks the value readOnly (request) or writeOnly (response)."""
        if any(part.get(self._exclusion_keyword) for part in scope):
            return True
        for branches in get_alternatives(scope):
            non_null = [
                self.expand_schema(branch) for branch in branches if branch != {"type": "null"}
            ]
            if non_null and all(map(self.is_value_excluded, non_null)):
                return True
        return False

    def get_property_scope(self, name: str, scope: Scope) -> Scope:
        schemas = [part.get("properties", {}).get(name) for part in scope]
        return [part for schema in schemas for part in self.expand_schema(schema)]

    def get_member_names(self, scope: Scope) -> set[str]:
        """Return the property names used in `scope`, and "*" if it constrains all members."""
        names: set[str] = set()
        for part in scope:
            names.update(part.get("properties", ()), part.get("required", ()))
            names.update(*part.get("dependentRequired", {}).values())
            if "items" in part or isinstance(part.get("additionalProperties"), Mapping):
                names.add("*")
            conditionals = [*part.get("anyOf", ()), *part.get("oneOf", ())]
            conditionals += [part.get("then"), part.get("else")]
            conditionals += part.get("dependentSchemas", {}).values()
            for schema in conditionals:
                names |= self.get_member_names(self.expand_schema(schema))
        return names

    def expand_schema(self, schema: Any) -> list[Mapping[str, Any]]:
        """Return `schema` and the schemas that it includes through `$ref` and `allOf`."""
        if not isinstance(schema, Mapping):
            return []
        schema = self.drop_ignored_siblings(schema)
        scope = [schema]
        if "$ref" in schema and "$ref" not in self._ignore:
            scope += self.expand_schema(resolve_pointer(self._spec, schema["$ref"]))
        if "allOf" not in self._ignore:
            for subschema in schema.get("allOf", ()):
                scope += self.expand_schema(subschema)
        return scope

    def drop_ignored_siblings(self, schema: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `schema` without the siblings of `$ref` in OpenAPI 3.0, except `description`."""
        if "$ref" in schema and is_openapi_3_0(self._spec):
            return {
                keyword: schema[keyword] for keyword in schema if keyword in ("$ref", "description")
            }
        return schema


def get_alternatives(scope: Scope) -> list[list[Any]]:
    """Return the list of branches of each `anyOf` and `oneOf` in `scope`."""
    return [part[keyword] for part in scope for keyword in ("anyOf", "oneOf") if part.get(keyword)]
