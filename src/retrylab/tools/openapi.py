"""Create tools from an OpenAPI 3 document.

An operation is imported only if all its constraints can be enforced, because invalid calls would
pass validation if a constraint were silently ignored.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PrivateAttr,
    create_model,
    model_serializer,
    model_validator,
)

from retrylab.core.patching.iri_parser import import_jsonschema
from retrylab.tools.declaration import Tool, ToolError
from retrylab.tools.scopes import is_openapi_3_0, resolve_pointer

import_jsonschema()

from retrylab.tools.schemas import SchemaConverter  # noqa: E402

if TYPE_CHECKING:
    import httpx

__all__ = ["tool_from"]

_DEFAULT_STYLES = {"path": "simple", "header": "simple", "query": "form"}
_IGNORED_HEADERS = ("accept", "content-type", "authorization")  # OpenAPI says to ignore these.
_OPEN_OBJECT_KEYWORDS = ("additionalProperties", "patternProperties", "unevaluatedProperties")


def tool_from(
    spec: Mapping[str, Any], path: str, method: str, *, ignore: Collection[str] = ()
) -> Tool:
    """Return the tool for the operation at `path` and `method` in the OpenAPI `spec`. Call it with
    `await tool.handler(client, arguments, key)`.

    GET and HEAD are reads. A write is keyed only if it declares `Idempotency-Key`. Raises
    `ValueError` for a constraint that cannot be enforced or a request that cannot be encoded.
    `ignore` lists the schema constraints to skip, such as "format: iban".
    """
    method = method.lower()
    try:
        if "swagger" in spec or not str(spec.get("openapi", "3.1")).startswith(("3.0", "3.1")):
            version = spec.get("swagger", spec.get("openapi"))
            raise ValueError(f"spec must be OpenAPI 3.0 or 3.1, got version {version!r}")
        path_item = _resolve_reference(spec, spec.get("paths", {}).get(path, {}), is_path_item=True)
        operation = path_item.get(method)
        if not isinstance(operation, Mapping):
            raise ValueError(f"spec does not define method {method!r} for path {path!r}")
        if path_item.get("servers") or operation.get("servers"):
            raise ValueError(
                "servers is not supported on a path or operation, "
                "because the client has one base URL"
            )
        request = _RequestTemplate(spec, path, method, SchemaConverter(spec, ignore, request=True))
        request.add_parameters([*path_item.get("parameters", ()), *operation.get("parameters", ())])
        if "requestBody" in operation:
            request.add_body(_resolve_reference(spec, operation["requestBody"]))
        returns = _create_return_type(spec, operation, SchemaConverter(spec, ignore, request=False))
    except ValueError as error:
        raise ValueError(f"Cannot import {method.upper()} {path}: {error}.") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{method.upper()} {path} is not valid OpenAPI: {error!r}.") from error
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", operation.get("operationId") or method + path)[:64]
    is_read = method in ("get", "head")
    return Tool(
        name=name,
        description=operation.get("description") or operation.get("summary", ""),
        kind="stateless-read" if is_read else "stateless-write",
        keyed=not is_read and request.key_schema is not None,
        arguments=_create_arguments_model(name, request),
        returns=returns,
        handler=request.send_request,
    )


class _RequestTemplate:
    """A mapping from a tool's flat arguments to an HTTP request.

    The arguments are the operation's parameters, plus either the body's fields or one `body`.
    """

    def __init__(
        self, spec: Mapping[str, Any], path: str, method: str, schemas: SchemaConverter
    ) -> None:
        self.spec, self.path, self.method, self.schemas = spec, path, method, schemas
        self.schema: dict[str, Any] = {"type": "object", "properties": {}, "required": []}
        self.schema["additionalProperties"] = False
        self.locations: dict[str, str] = {}
        self.key_schema: Any = None
        """The schema of `Idempotency-Key`, if that is declared."""
        self.body_schema: Any = None
        """The schema of the body, if its fields are arguments."""
        self.media_type = ""

    def add_parameters(self, declarations: list[Any]) -> None:
        """Add an argument per parameter in `declarations`. The last duplicate takes precedence."""
        parameters = {}
        for declaration in declarations:
            parameter = _resolve_reference(self.spec, declaration)
            location = parameter["in"]
            name = parameter["name"].lower() if location == "header" else parameter["name"]
            parameters[name, location] = parameter
        for (name, location), parameter in parameters.items():
            if location != "header" or name not in _IGNORED_HEADERS:
                self._add_parameter(name, location, parameter)
        path_names = {name for name, location in self.locations.items() if location == "path"}
        mismatched_names = path_names ^ set(re.findall(r"{(.*?)}", self.path))
        if mismatched_names:
            raise ValueError(
                f"{min(mismatched_names)!r} must be in both the path template and the parameters"
            )

    def _add_parameter(self, name: str, location: str, parameter: Mapping[str, Any]) -> None:
        default_style = _DEFAULT_STYLES.get(location)
        has_default_style = default_style and parameter.get("style", default_style) == default_style
        if not has_default_style or "schema" not in parameter or parameter.get("allowReserved"):
            raise ValueError(
                f"the {location} parameter {name!r} must be a path, query or header parameter "
                "with a schema and the default style"
            )
        schema = self.schemas.convert_schema(parameter["schema"])
        if (name, location) == ("idempotency-key", "header"):
            self.key_schema = schema
            return
        allows_array = location == "query" and parameter.get("explode", True)
        for subschema in self.schemas.iter_subschemas(schema, conditional=True):
            types = subschema.get("type", "")
            if "object" in types or ("array" in types and not allows_array):
                raise ValueError(
                    f"the {location} parameter {name!r} must be a scalar or an exploded query array"
                )
        if "description" in parameter and isinstance(schema, dict):
            schema["description"] = parameter["description"]
        required = location == "path" or parameter.get("required")
        self._add_argument(parameter["name"], schema, location, required=required)

    def add_body(self, request_body: Mapping[str, Any]) -> None:
        """Add an argument per field of `request_body`.

        If there are no fields or a name collides, add a single `body` argument instead.
        """
        content = _find_json_content(request_body)
        if not content:
            raise ValueError(
                "requestBody must have a JSON media type, "
                f"got {list(request_body.get('content') or ())}"
            )
        self.media_type, source_schema = content
        schema = self.schemas.convert_schema(source_schema)
        names, is_open = _get_declared_fields(self.schemas, schema)
        if not names or self.locations.keys() & names:
            self._add_argument("body", schema, "body", required=request_body.get("required"))
            return
        self.body_schema = schema
        self.schema["additionalProperties"] = is_open
        subschemas = list(self.schemas.iter_subschemas(schema))
        required_names = [name for part in subschemas for name in part.get("required", ())]
        property_maps = [part.get("properties", {}) for part in subschemas]
        for name in dict.fromkeys(names):
            field_schemas = [properties[name] for properties in property_maps if name in properties]
            if False in field_schemas:  # The field is forbidden, for example by readOnly.
                continue
            if len(field_schemas) > 1:
                field_schema = {"allOf": field_schemas}
            else:
                field_schema = field_schemas[0] if field_schemas else {}
            self._add_argument(name, field_schema, "field", required=name in required_names)

    def validate_arguments(self, values: Any) -> None:
        self.schemas.validate_value(self.schema, values)
        if self.body_schema is not None:  # Enforce constraints that span several fields.
            self.schemas.validate_value(self.body_schema, self._select_arguments("field", values))

    async def send_request(
        self, client: httpx.AsyncClient, values: Mapping[str, Any], key: str | None = None
    ) -> httpx.Response:
        path = self.path
        for name, value in self._select_arguments("path", values).items():
            if value in (None, "", ".", ".."):  # These values would allow path traversal.
                raise ToolError(f"{name} cannot be {value!r}.", code="bad-arguments")
            path = path.replace(f"{{{name}}}", quote(_format_parameter(value), safe=""))
        headers = {
            name: _format_parameter(value)
            for name, value in self._select_arguments("header", values).items()
            if value is not None
        }
        query = {
            name: [*map(_format_parameter, value if isinstance(value, list) else [value])]
            for name, value in self._select_arguments("query", values).items()
            if value is not None
        }
        if self.key_schema is not None and (key or self.method not in ("get", "head")):
            if not key:
                raise ValueError(
                    f"key is required, because {self.method.upper()} {self.path} declares an "
                    f"Idempotency-Key header, got {key!r}."
                )
            self.schemas.validate_value(self.key_schema, key)
            headers["Idempotency-Key"] = key
        body = self._select_arguments("body", values)
        if self.body_schema is not None:
            body["body"] = self._select_arguments("field", values)
        if body:
            headers["Content-Type"] = self.media_type
        return await client.request(
            self.method,
            path,
            params=query or None,
            headers=headers,
            content=json.dumps(body["body"]) if body else None,
            extensions={"url.template": self.path},
        )

    def _add_argument(self, name: str, schema: Any, location: str, *, required: object) -> None:
        if name in self.locations:
            raise ValueError(f"argument names must be unique, got two named {name!r}")
        self.locations[name], self.schema["properties"][name] = location, schema
        if required:
            self.schema["required"].append(name)

    def _select_arguments(self, location: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `values` that are sent in `location`. Undeclared names are body fields."""
        return {
            name: value
            for name, value in values.items()
            if self.locations.get(name, "field") == location
        }


def _create_arguments_model(name: str, request: _RequestTemplate) -> type[BaseModel]:
    """Return a pydantic model, named `name`, for the arguments of `request`.

    The model validates with JSON Schema and serializes its input unchanged.
    """

    class Arguments(BaseModel):
        _raw_values: dict[str, Any] = PrivateAttr()

        @model_validator(mode="wrap")
        @classmethod
        def _validate_values(cls, values: Any, build: Any) -> Any:
            request.validate_arguments(values)
            arguments = build(values)
            arguments._raw_values = values
            return arguments

        @model_serializer
        def _serialize_values(self) -> dict[str, Any]:
            return self._raw_values  # An omitted field must not be serialized as null.

        @classmethod
        def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
            defs = request.schemas.defs
            return request.schema | ({"$defs": defs} if defs else {})

    fields: dict[str, Any] = {}
    for field in request.locations:
        is_reserved = field.startswith(("_", "model_")) or hasattr(BaseModel, field)
        fields[f"field {field}" if is_reserved else field] = Any, Field(None, alias=field)
    return create_model(name, __base__=Arguments, **fields)


def _create_return_type(
    spec: Mapping[str, Any], operation: Mapping[str, Any], schemas: SchemaConverter
) -> Any:
    """Return a type that accepts any 2xx body of `operation` and drops undeclared fields."""
    alternatives = []
    has_json_response = False
    for status_code, declaration in operation.get("responses", {}).items():
        if not str(status_code).startswith("2"):
            continue
        response = _resolve_reference(spec, declaration)
        content = _find_json_content(response)
        if content:
            has_json_response = True
            alternatives.append(content[1])
        else:
            alternatives.append({"type": "string" if response.get("content") else "null"})
    if not has_json_response:
        return Any
    source_schema = {"anyOf": alternatives} if len(alternatives) > 1 else alternatives[0]
    schema = schemas.convert_schema(source_schema)
    names, is_open = _get_declared_fields(schemas, schema)

    def validate_result(value: Any) -> Any:
        schemas.validate_value(schema, value)
        if isinstance(value, dict) and names and not is_open:
            return {name: value[name] for name in value if name in names}
        return value

    return Annotated[Any, AfterValidator(validate_result)]


def _get_declared_fields(schemas: SchemaConverter, schema: Any) -> tuple[list[str], bool]:
    """Return the field names of `schema`, and whether it explicitly allows additional fields."""
    names: list[str] = []
    is_open = False
    for subschema in schemas.iter_subschemas(schema, conditional=True):
        names += subschema.get("properties", ())
        names += subschema.get("required", ())
        if any(subschema.get(keyword, False) is not False for keyword in _OPEN_OBJECT_KEYWORDS):
            is_open = True
    return names, is_open


def _resolve_reference(spec: Mapping[str, Any], node: Any, *, is_path_item: bool = False) -> Any:
    """Resolve the `$ref` of `node` in `spec`, keeping all siblings only if `is_path_item`."""
    overridable = () if is_openapi_3_0(spec) else ("summary", "description")
    for _ in range(100):
        if "$ref" not in node:
            return node
        names = [name for name in node if name != "$ref" and (is_path_item or name in overridable)]
        node = resolve_pointer(spec, node["$ref"]) | {name: node[name] for name in names}
    raise ValueError("a $ref chain is circular or exceeds the limit of 100 references")


def _find_json_content(part: Mapping[str, Any]) -> tuple[str, Any] | None:
    """Return the JSON media type and schema of `part`, a request body or response, or None."""
    for media_type, content in part.get("content", {}).items():
        if media_type.partition(";")[0].strip().endswith(("/json", "+json")):
            return media_type, content.get("schema", {})
    return None


def _format_parameter(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # To JSON Schema, 2.0 is an integer.
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value)
