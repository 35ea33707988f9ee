"""An instructor's file: small exercises that test the grader without depending on the course."""

from starlette.responses import JSONResponse

from retrylab import Case, exercise
from retrylab.grading.exercises.question import Part, question


def make_shop(process):
    seen = set()

    async def app(scope, receive, send):
        key = dict(scope["headers"]).get(b"idempotency-key")
        if key is None or key not in seen:
            seen.add(key)
            await process.effect("order")
        await JSONResponse({"id": "order-1"})(scope, receive, send)

    return app


@exercise(
    lesson="shop",
    points=2,
    signature="async def order(client)",
    hints=["Think of a lost reply.", "Send one key."],
)
def order(load):
    async def one_order(world):
        world.serve("shop", make_shop)
        placed = await load()(world.client("shop", timeout=2))
        await world.settle()
        assert placed == "order-1", f"It returned {placed!r}."
        assert len(world.effects("order")) == 1, "Ada got two orders."

    yield Case("a quiet day", one_order)
    yield Case("a lost reply", one_order, max_faults=1, faults=["drop-response"])
    return "One key for one intent."


@exercise(lesson="shop", signature="def double(number)")
def double(load):
    assert load()(21) == 42, "Twice 21 is 42."
    yield from ()


q_shop = question(
    "q_shop",
    Part(
        choices={"a": "Retry", "b": "Retry with a key"},
        reasons={1: "It is faster", 2: "The shop can tell a repeat"},
        answer=("b", 2),
        feedback={"a": "That orders twice.", 1: "It takes as long."},
    ),
    lesson="quiz",
    model_answer="The key names the intent.",
)
