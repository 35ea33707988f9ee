import pytest

from retrylab.tools import lab

TOOLS = [lab.clone, lab.inspect_clone, lab.remove_clone]


@pytest.mark.parametrize(("file", "expected_file_count"), [("README.md", 1), ("app.py", 2)])
def test_partial_clone_blocks_next_clone_until_removed(run_with_tools, file, expected_file_count):
    async def run_clone_scenario(world, harness, client):
        target = {"session": (await harness.call("open_workspace")).value, "directory": "app"}

        async def clone_and_inspect_repository():
            result = await harness.call("clone", target | {"url": "git/app"})
            directory = (await harness.call("inspect_clone", target)).value
            return (
                result.error or result.value["exit_code"],
                directory["state"],
                len(directory["files"]),
            )

        results = [await clone_and_inspect_repository(), await clone_and_inspect_repository()]
        await harness.call("remove_clone", target)
        return [*results, await clone_and_inspect_repository()]

    assert run_with_tools(TOOLS, run_clone_scenario, f"stall at tools step fetch {file}") == [
        (124, "partial", expected_file_count),
        ("already-exists", "partial", expected_file_count),
        (0, "complete", 3),
    ]
