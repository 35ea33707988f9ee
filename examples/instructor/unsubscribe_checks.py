"""An instructor's own exercise. docs/instructors.md walks through it."""

import httpx
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from retrylab import Case, exercise

FAULTS = ["refuse", "drop-request", "drop-response", "error-before", "error-after"]


def newsletter(process):
    async def remove(request):
        name = request.path_params["name"]
        if name == "admin":
            return Response(status_code=403)
        if not await process.redis.srem("subscribers", name):
            return Response(status_code=404)
        await process.effect("unsubscribe", who=name)
        return Response(status_code=204)

    return Starlette(routes=[Route("/subscribers/{name}", remove, methods=["DELETE"])])


@exercise(
    lesson="homework",
    points=4,
    signature="async def unsubscribe(client, name)",
    hints=[
        "What does the second DELETE answer when only the first one's reply was lost?",
        "A 404 means that the goal is reached. Retry timeouts and 5xx, and raise the rest.",
    ],
)
def unsubscribe(load):
    def removing(name):
        async def scenario(world):
            await world.redis.sadd("subscribers", "ada", "grace")
            world.serve("newsletter", newsletter, faults=FAULTS)
            await load()(world.client("newsletter", timeout=2), name)
            await world.settle()
            left = await world.redis.smembers("subscribers")
            assert name not in left, f"It returned, but {name} is still subscribed."
            assert left == {"ada", "grace"} - {name}, "It removed somebody else."

        return scenario

    yield Case("a calm network", removing("grace"))
    yield Case("a bad network", removing("ada"), max_faults=2, points=2)
    yield Case("somebody who never subscribed", removing("nobody"), points=1)
    ### BEGIN HIDDEN TESTS

    async def forbidden(world):
        world.serve("newsletter", newsletter)
        try:
            await load()(world.client("newsletter", timeout=2), "admin")
        except httpx.HTTPStatusError:
            assert len(world.requests()) == 1, "It retried a 403, which will never change."
        else:
            raise AssertionError("The server answered 403, and it did not raise.")

    yield Case("a removal that is forbidden", forbidden, points=1)
    ### END HIDDEN TESTS
