import json

import httpx
import pytest

from retrylab.agents.guardrails import validated
from retrylab.agents.model import ToolCall
from retrylab.tools import Policy, ToolError
from retrylab.tools.openapi import tool_from

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
COMPONENTS = {
    "schemas": {
        "Small": {"type": "integer", "maximum": 5},
        "Id": {"type": "string", "readOnly": True},
        "Tree": {"type": "array", "items": {"$ref": "#/components/schemas/Tree"}},
        "Itself": {"$ref": "#/components/schemas/Itself"},
    },
    "parameters": {"Key": {"name": "Idempotency-Key", "in": "header", "schema": {"maxLength": 5}}},
}


def create_ref(name, kind="schemas"):
    return {"$ref": f"#/components/{kind}/{name}"}


def create_content(schema, media_type="application/json"):
    return {"content": {media_type: {"schema": schema}}}


def create_parameter(name, location="query", schema=STRING, **extra_fields):
    return {"name": name, "in": location, "schema": schema, **extra_fields}


def import_operation(body=None, *, path="/x", method="post", shared=(), ignore=(), **operation):
    if body is not None:
        operation["requestBody"] = create_content(body)
    item = {method: operation, "parameters": list(shared)}
    spec = {"openapi": "3.1.0", "paths": {path: item}, "components": COMPONENTS}
    return tool_from(spec, path, method, ignore=ignore)


async def capture_request(tool, arguments, key=None):
    transport = httpx.MockTransport(lambda request: httpx.Response(200))
    async with httpx.AsyncClient(transport=transport, base_url="http://shop") as client:
        return (await tool.handler(client, tool.parse(arguments).model_dump(), key)).request


@pytest.mark.parametrize(
    ("constraint", "valid", "invalid"),
    [
        (INTEGER, 0, None),
        (INTEGER, 1, True),
        ({"maximum": 5}, 5, float("nan")),
        ({"enum": ["a", "b"]}, "a", "c"),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"pattern": r"^\d+$"}, "12", "12\n"),
        ({"pattern": r"^[$]\d$"}, "$1", "$١"),
        ({"format": "date"}, "2026-02-28", "2026-02-30"),
        ({"format": "int32"}, 2**31 - 1, 2**31),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"type": "string", "nullable": True}, None, 1),
        ({"items": create_ref("Small"), "uniqueItems": True}, [1, 5], [1, 6]),
        (create_ref("Small") | {"minimum": 2}, 2, 1),
        (create_ref("Tree"), [[[]]], [[1]]),
    ],
)
def test_parse_enforces_field_constraint(constraint, valid, invalid):
    tool = import_operation({"properties": {"a": constraint}})
    assert tool.parse({"a": valid}).model_dump() == {"a": valid}
    with pytest.raises(ToolError, match="Bad arguments"):
        tool.parse({"a": invalid})


@pytest.mark.parametrize(
    ("constraint", "valid", "invalid"),
    [
        ({"allOf": [{"properties": {"a": {"maximum": 5}}}]}, {"a": 5}, {"a": 6}),
        ({"allOf": [{"required": ["a"]}]}, {"a": 0}, {}),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}, {"a": 1, "b": 1}),
        ({"not": {"required": ["b"]}}, {"a": 1}, {"b": 1}),
        ({"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
        ({"if": {"required": ["a"]}, "then": {"required": ["c"]}}, {"a": 1, "c": 1}, {"a": 1}),
        ({"maxProperties": 1}, {"a": 1}, {"a": 1, "b": 1}),
        ({"additionalProperties": STRING}, {"c": "x"}, {"c": 1}),
        ({}, {}, {"undeclared": 1}),
        (
            {"properties": {"a": INTEGER, "id": create_ref("Id")}, "required": ["id"]},
            {"a": 1},
            {"id": "1"},
        ),
    ],
)
async def test_body_constraint_applies_to_body_fields_only(constraint, valid, invalid):
    tool = import_operation(
        {"properties": {"a": INTEGER, "b": INTEGER}} | constraint,
        parameters=[create_parameter("q")],
    )
    assert json.loads((await capture_request(tool, valid | {"q": "x"})).content) == valid
    with pytest.raises(ToolError, match="Bad arguments"):
        tool.parse(invalid)


@pytest.mark.parametrize(
    ("operation", "expected_message"),
    [
        ({"body": {"properties": {"a": {"maximun": 5}}}}, "'maximun' cannot be enforced"),
        ({"body": {"items": {"format": "iban"}}}, "'format: iban' cannot be enforced"),
        ({"body": {"maximum": "5"}}, "invalid"),
        ({"body": {"$ref": "other.json#/a"}}, "outside the document"),
        ({"body": create_ref("Missing")}, "does not resolve"),
        ({"body": create_ref("Itself")}, "circular definition"),
        ({"requestBody": create_content({}, "multipart/form-data")}, "must have a JSON media type"),
        ({"parameters": [create_parameter("a", "cookie")]}, "cookie parameter"),
        ({"parameters": [create_parameter("a", style="deepObject")]}, "default style"),
        (
            {"parameters": [create_parameter("a", schema={"type": "array"}, explode=False)]},
            "must be a scalar",
        ),
        ({"parameters": [create_parameter("a"), create_parameter("a", "header")]}, "named 'a'"),
        ({"parameters": [{"name": "a"}]}, "not valid OpenAPI"),
        ({"path": "/x/{a}"}, "'a' must be in both"),
        ({"servers": [{"url": "/v2"}]}, "servers"),
        ({"responses": {"200": create_content({"contentEncoding": "base64"})}}, "contentEncoding"),
    ],
)
def test_tool_from_rejects_unsupported_feature_by_name(operation, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        import_operation(**operation)


def test_ignore_skips_only_named_constraint():
    tool = import_operation(
        {"properties": {"a": STRING | {"format": "iban"}}}, ignore=["format: iban"]
    )
    assert tool.parse({"a": "?"}).a == "?"
    with pytest.raises(ToolError):
        tool.parse({"a": 1})


async def test_handler_sends_each_parameter_in_declared_location():
    tool = import_operation(
        {"properties": {"json": INTEGER, "_id": INTEGER}},
        path="/orders/{order-id}",
        shared=[
            create_parameter("order-id", "path"),
            create_parameter("all"),
            create_ref("Key", "parameters"),
        ],
        parameters=[
            create_parameter("all", schema={"type": "boolean"}),
            create_parameter("tag", schema={"type": "array"}),
            create_parameter("X-Region", "header", required=True),
        ],
    )
    arguments = {"order-id": "a/b", "all": False, "tag": ["x", 2], "X-Region": "eu", "_id": 0}
    request = await capture_request(tool, arguments, "k")
    assert request.url == "http://shop/orders/a%2Fb?all=false&tag=x&tag=2"
    assert (request.headers["X-Region"], request.headers["Idempotency-Key"]) == ("eu", "k")
    assert json.loads(request.content) == {"_id": 0}
    assert tool.spec()["parameters"]["required"] == ["order-id", "X-Region"]
    with pytest.raises(ToolError, match="order-id cannot be"):
        await capture_request(tool, arguments | {"order-id": ".."}, "k")
    for key, expected_message in (None, "key is required"), ("k" * 6, "too long"):
        with pytest.raises(ValueError, match=expected_message):
            await capture_request(tool, arguments, key)


@pytest.mark.parametrize(
    ("schema", "body"), [({"type": "array"}, []), ({"properties": {"id": INTEGER}}, {"id": 1})]
)
async def test_non_object_or_colliding_body_is_single_argument(schema, body):
    request = await capture_request(
        import_operation(schema, parameters=[create_parameter("id")]), {"id": "a", "body": body}
    )
    assert (request.url.query, json.loads(request.content)) == (b"id=a", body)


def test_write_is_keyed_only_if_idempotency_key_is_declared():
    keyed = [create_ref("Key", "parameters")]
    tools = [
        import_operation(method="get"),
        import_operation(method="put"),
        import_operation(parameters=keyed),
    ]
    assert [tool.policy for tool in tools] == [Policy.RETRY, Policy.STOP, Policy.KEY]


async def test_result_matches_any_2xx_schema_and_drops_undeclared_fields():
    responses = {
        200: create_content({"properties": {"n": create_ref("Small")}, "type": "object"}),
        "204": {},
    }
    tool = import_operation(operationId="pay", responses=responses)

    async def validate_result(result):
        async def call_tool(call):
            return result

        return await validated(call_tool, [tool])(ToolCall(id="1", name="pay"))

    assert await validate_result({"n": 1, "card": "4000"}) == {"n": 1}
    assert await validate_result(None) is None
    with pytest.raises(ToolError, match="malformed"):
        await validate_result({"n": 6})


async def test_tool_from_round_trips_with_fastapi(
    require_dependency,
):
    require_dependency(module="fastapi")
    from typing import Annotated

    from fastapi import FastAPI, Header
    from pydantic import BaseModel, Field

    class Refund(BaseModel):
        cents: int = Field(gt=0)
        note: str | None = None

    app = FastAPI()

    @app.post("/orders/{order}")
    async def create_refund(
        order: int, body: Refund, idempotency_key: Annotated[str, Header()]
    ) -> Refund:
        return Refund(cents=body.cents, note=f"{order} {idempotency_key}")

    tool = tool_from(app.openapi(), "/orders/{order}", "post")
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://shop"
    ) as client:
        response = await tool.handler(
            client, tool.parse({"order": 7, "cents": 5}).model_dump(), "k"
        )
    assert tool.keyed and tool.dump(response.json()) == {"cents": 5, "note": "7 k"}
    with pytest.raises(ToolError, match="cents: 0"):
        tool.parse({"order": 7, "cents": 0})
