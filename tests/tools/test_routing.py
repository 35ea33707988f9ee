from retrylab.tools import lab


def test_affinity_distributes_keys_and_keeps_them_after_scale_up(run_with_tools):
    async def run_scale_up_scenario(world, harness, client):
        async def open_sessions():
            calls = [harness.call("open_workspace", key=f"k{n}") for n in range(12)]
            return [(await call).value for call in calls]

        before = await open_sessions()
        world.service.add()
        return before, await open_sessions()

    before, after = run_with_tools([lab.open_workspace], run_scale_up_scenario, instances=2)
    assert before == after
    assert {session.partition(".")[0] for session in before} == {"tools-1", "tools-2"}


def test_call_to_stopped_instance_fails_with_wrong_instance(run_with_tools):
    async def call_stopped_instance(world, harness, client):
        session = (await harness.call("open_terminal_session")).value
        world.service.kill(session.partition(".")[0], restart=False)
        result = await harness.call("run_command", {"session": session, "command": "pwd"})
        return result.status, result.error

    assert run_with_tools([lab.run_command], call_stopped_instance, instances=2) == (
        "failed",
        "wrong-instance",
    )
