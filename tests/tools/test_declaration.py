import pytest
from pydantic import BaseModel

from retrylab.tools import Harness, Policy, ToolError, lab, tool


class Address(BaseModel):
    city: str


async def ship_boxes(context, reference: str, to: Address, boxes: int = 1) -> Address:
    """Ship boxes."""
    return to


def test_policy_is_derived_from_declaration():
    assert lab.search_docs.policy is Policy.RETRY
    assert lab.submit_expense_report.policy is Policy.KEY
    assert lab.open_terminal_session.policy is Policy.KEY
    assert lab.submit_legacy_report.policy is Policy.LOOK
    assert lab.run_command.policy is Policy.INSPECT
    assert tool(kind="stateless-write")(ship_boxes).policy is Policy.STOP


def test_spec_is_derived_from_signature():
    spec = tool(kind="stateless-write")(ship_boxes).spec()
    assert (spec["name"], spec["description"]) == ("ship_boxes", "Ship boxes.")
    assert spec["parameters"]["required"] == ["reference", "to"]
    assert lab.run_command.spec()["parameters"]["required"] == ["session", "command"]


def test_parse_names_each_invalid_argument():
    with pytest.raises(ToolError, match=r"to\.city: Field required; boxes: .*; colour: Extra"):
        tool(kind="stateless-write")(ship_boxes).parse(
            {"reference": "r", "to": {}, "boxes": "many", "colour": "red"}
        )


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"kind": "write"}, "stateless-write"),
        ({"kind": "stateless-read", "keyed": True}, 'require kind="stateless-write"'),
        ({"kind": "stateless-write", "lookup": lab.send_email}, "must be a stateless-read"),
        (
            {"kind": "stateless-write", "lookup": lab.search_docs},
            "subset of the arguments of ship_boxes",
        ),
        ({"kind": "stateless-write", "settles_within": 5}, "requires a lookup"),
        ({"kind": "stateful"}, "opens_session=True or"),
        ({"kind": "stateless-read", "opens_session": True}, "other kinds accept neither"),
        (
            {"kind": "stateful", "session": lab.run_command},
            "session must be a tool with opens_session=True",
        ),
        ({"kind": "stateless-read", "name": "a/b"}, "should match pattern"),
    ],
)
def test_tool_rejects_inconsistent_options(options, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        tool(**options)(ship_boxes)


def test_tool_requires_async_handler_with_named_parameters():
    async def accept_any_keywords(context, **keywords): ...

    with pytest.raises(TypeError, match="async def"):
        tool(kind="stateless-read")(lambda context: 1)
    with pytest.raises(TypeError, match="keywords"):
        tool(kind="stateless-read")(accept_any_keywords)


def test_harness_rejects_duplicate_tool_names():
    with pytest.raises(ValueError, match="named ship_boxes"):
        Harness(
            None,
            [tool(kind="stateless-read")(ship_boxes), tool(kind="stateless-write")(ship_boxes)],
        )


def test_tool_error_rejects_5xx_status():
    with pytest.raises(ValueError, match="400 to 498"):
        ToolError("broken", status=500)
