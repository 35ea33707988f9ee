"""Tests for OpenAPI 3.0 and 3.1 schemas, ECMA-262 patterns and formats, via `tool_from`."""

import pytest

from retrylab.tools import ToolError
from retrylab.tools.openapi import tool_from


def create_ref(name, **siblings):
    return {"$ref": f"#/components/schemas/{name}", **siblings}


PET, NEEDS_ID = create_ref("Pet"), create_ref("NeedsId")
SCHEMAS = {
    "Name": {"type": "string"},
    "Id": {"type": "string", "readOnly": True},
    "IdAlias": create_ref("Id"),
    "Pet": {"properties": {"id": create_ref("Id"), "name": create_ref("Name")}},
    "NeedsId": {"required": ["id", "name"]},
    "Node": {"allOf": [PET, NEEDS_ID, {"properties": {"child": create_ref("Node")}}]},
    "Loop": {"oneOf": [create_ref("Loop")]},
}
REX = {"name": "Rex"}


def import_operation(operation, version="3.0.3", schemas=SCHEMAS):
    components = {"schemas": schemas, "parameters": {"Q": {"name": "q", "in": "query"}}}
    components["parameters"]["Q"]["schema"] = {}
    spec = {"openapi": version, "paths": {"/x": {"post": operation}}, "components": components}
    return tool_from(spec, "/x", "post")


def create_content(schema):
    return {"content": {"application/json": {"schema": schema}}}


def is_body_accepted(schema, body, version="3.0.3"):
    tool = import_operation({"requestBody": create_content(schema)}, version)
    try:
        tool.parse(body)
    except ToolError:
        return False
    return True


def is_value_accepted(schema, value, version="3.0.3"):
    return is_body_accepted({"properties": {"value": schema}}, {"value": value}, version)


def require_id(id_schema):
    return {"properties": {"id": id_schema, "name": {}}, "required": ["id", "name"]}


@pytest.mark.parametrize("version", ["3.0.3", "3.1.0"])
@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [PET, NEEDS_ID]},
        {"allOf": [NEEDS_ID, {"allOf": [PET]}]},
        {"allOf": [PET], "required": ["id", "name"]},
        {"allOf": [PET], "oneOf": [NEEDS_ID, {"required": ["id", "tag"]}]},
        {"allOf": [PET], "oneOf": [{"required": ["id"]}, {"required": ["name"]}]},
        {"allOf": [PET], "required": ["name"], "not": {"required": ["id"]}},
        {"allOf": [PET], "required": ["name"], "dependentRequired": {"name": ["id"]}},
        {"allOf": [PET, {"if": {}, "then": NEEDS_ID}]},
        {"anyOf": [PET], "required": ["id", "name"]},
        require_id(create_ref("IdAlias")),
        require_id({"allOf": [create_ref("Id")]}),
        require_id({"anyOf": [create_ref("Id"), {"type": "null"}]}),
        create_ref("Node"),
    ],
)
def test_read_only_property_is_neither_required_nor_accepted_in_request(schema, version):
    for is_accepted in (is_body_accepted, is_value_accepted):
        assert is_accepted(schema, REX, version)
        assert not is_accepted(schema, REX | {"id": "1"}, version)
        assert not is_accepted(schema, {}, version)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (
            {"allOf": [{"properties": {"pet": PET}}, {"properties": {"pet": NEEDS_ID}}]},
            {"pet": REX},
            {"pet": {}},
        ),
        ({"allOf": [{"items": PET}, {"items": NEEDS_ID}]}, [REX], [{}]),
        (create_ref("Node"), REX | {"child": REX}, REX | {"child": {}}),
        (
            {"properties": {"pet": {"allOf": [PET, NEEDS_ID]}, "other": NEEDS_ID}},
            {"pet": REX},
            {"other": REX},
        ),
        (
            {"required": ["id"], "oneOf": [require_id(create_ref("Id")), {"required": ["tag"]}]},
            REX,
            {"tag": "a"},
        ),
        (
            {"oneOf": [require_id(create_ref("Id")), {"required": ["id", "tag"]}]},
            {"id": "1", "tag": "a"},
            {"tag": "a"},
        ),
        ({"items": create_ref("Id")}, ["1"], [1]),
    ],
)
def test_read_only_applies_only_to_declaring_object_and_branch(schema, valid, invalid):
    assert is_value_accepted(schema, valid)
    assert not is_value_accepted(schema, invalid)


def test_parameter_accepts_read_only_schema():
    tool = import_operation(
        {"parameters": [{"name": "id", "in": "query", "schema": SCHEMAS["Id"]}]}
    )
    assert tool.parse({"id": "1"}).model_dump() == {"id": "1"}


def test_response_requires_read_only_but_not_write_only_properties():
    password = {"properties": {"password": {"writeOnly": True}}}
    schema = {"allOf": [PET, password, {"required": ["id", "password"]}]}
    tool = import_operation({"responses": {"200": create_content(schema)}})
    assert tool.dump({"id": "1"}) == {"id": "1"}
    with pytest.raises(ValueError, match="'id' is a required property"):
        tool.dump(REX)


@pytest.mark.parametrize("sibling", [{"maxLength": 1}, {"readOnly": True}, {"enum": ["a"]}])
def test_siblings_of_ref_apply_in_3_1_only(sibling):
    assert is_value_accepted(create_ref("Name", **sibling), "Rex", "3.0.3")
    assert not is_value_accepted(create_ref("Name", **sibling), "Rex", "3.1.0")


@pytest.mark.parametrize(("version", "expected"), [("3.0.3", {}), ("3.1.0", {"description": "Q"})])
def test_reference_object_overrides_only_description(version, expected):
    reference = {"$ref": "#/components/parameters/Q", "required": True, "description": "Q"}
    parameters = import_operation({"parameters": [reference]}, version).spec()["parameters"]
    assert (parameters["required"], parameters["properties"]["q"]) == ([], expected)


def test_tool_from_imports_long_reference_chain():
    schemas = {f"S{n}": {"properties": {"next": create_ref(f"S{n + 1}")}} for n in range(300)}
    operation = {"requestBody": create_content(create_ref("S0"))}
    tool = import_operation(operation, schemas=schemas | {"S300": {}})
    assert len(tool.spec()["parameters"]["$defs"]) == 301


def test_tool_from_rejects_circular_branch():
    with pytest.raises(ValueError, match="circular definition"):
        is_value_accepted(create_ref("Loop"), 1)


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"^\S+$", "a\x85b", "a\u00a0b"),
        (r"^[\s]$", "\ufeff", "\x1c"),
        (r"^.+$", "😀", "a\rb"),
        (r"^.+$", "ab", "a\u2028b"),
        (r"^\w+$", "a", "é"),
        (r"^\d$", "1", "١"),
        (r"^a$", "a", "a\n"),
        (r"^[^]$", "\n", ""),
        (r"^\p{L}+$", "é", "p{L}"),
        (r"^\cJ$", "\n", "cJ"),
        (r"^(?<letter>a)\k<letter>$", "aa", "ab"),
        (r"^[\w-.]\-\_$", ".-_", "!-_"),
        (r"^a{,2}$", "a{,2}", "aa"),
    ],
)
def test_patterns_follow_ecma_262_in_every_keyword(pattern, valid, invalid):
    assert is_value_accepted({"pattern": pattern}, valid)
    assert not is_value_accepted({"pattern": pattern}, invalid)
    pattern_schema = {"patternProperties": {pattern: {"type": "integer"}}}
    assert is_value_accepted(pattern_schema, {invalid: "text"}, "3.1.0")
    assert not is_value_accepted(pattern_schema, {valid: "text"}, "3.1.0")
    for schema in (
        {"propertyNames": {"pattern": pattern}},
        pattern_schema | {"additionalProperties": False},
        {"allOf": [pattern_schema], "unevaluatedProperties": False},
    ):
        assert is_value_accepted(schema, {valid: 1}, "3.1.0")
        assert not is_value_accepted(schema, {invalid: 1}, "3.1.0")


@pytest.mark.parametrize("pattern", [r"\Aa\Z", "(?i)a", "(?P<a>a)", r"\p{Alnum}", "("])
def test_tool_from_rejects_non_ecma_262_pattern(pattern):
    for schema in ({"pattern": pattern}, {"patternProperties": {pattern: {}}}):
        with pytest.raises(ValueError, match="Cannot import"):
            is_value_accepted(schema, "a")


@pytest.mark.parametrize(
    ("format_name", "valid", "invalid"),
    [
        ("email", "ada+x@example.com", "@"),
        ("email", '"a b"@example.com', "a b@example.com"),
        ("email", "a.b@localhost", "a..b@example.com"),
        ("email", "a@[127.0.0.1]", "a@[127.0.0.300]"),
        ("email", "a@[IPv6:::1]", "a@b@example.com"),
        ("email", "a@a-b.com", "a@-b.com"),
        ("email", "a@example.com", "é@example.com"),
        ("idn-email", "é@例.example", "é@example.com\n"),
        ("uuid", "00000000-0000-0000-0000-00000000000a", "00000000-0000-0000-0000-0000000000_a"),
        ("date", "2026-02-28", "2026-02-28\n"),
        ("regex", "(?<a>a)", "(?P<a>a)"),
    ],
)
def test_format_is_enforced_on_strings_only(format_name, valid, invalid):
    assert is_value_accepted({"format": format_name}, valid)
    assert is_value_accepted({"format": format_name}, 1)
    assert not is_value_accepted({"format": format_name}, invalid)


def test_date_time_format_rejects_trailing_newline(require_dependency):
    require_dependency(module="rfc3339_validator")
    assert is_value_accepted({"format": "date-time"}, "2026-02-28T00:00:00Z")
    assert not is_value_accepted({"format": "date-time"}, "2026-02-28T00:00:00Z\n")
