import pytest

import retrylab
from retrylab.tools import Harness, affinity, tool_app


@pytest.fixture
def run_with_tools():
    """Return a function that serves `tools` and runs `tool_scenario(world, harness, client)`."""

    def run_with_tools(
        tools, tool_scenario, plan="", *, instances=1, route=affinity, deadline=60, **options
    ):
        async def serve_tools_and_run_scenario(world):
            app = tool_app(tools, **options)
            world.service = world.serve("tools", app, instances=instances, route=route)
            client = world.client("tools")
            return await tool_scenario(world, Harness(client, tools, deadline=deadline), client)

        run = retrylab.run(serve_tools_and_run_scenario, plan)
        assert run.ok, repr(run)
        return run.value

    return run_with_tools
