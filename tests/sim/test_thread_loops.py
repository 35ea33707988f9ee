"""An event loop in a worker thread has only its own tasks, as it does outside the simulator."""

import asyncio

import pytest

import retrylab


async def cancel_other_tasks():
    """Cancel every other task of the running loop, and return their number."""
    other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in other_tasks:
        task.cancel()
    await asyncio.gather(*other_tasks, return_exceptions=True)
    return len(other_tasks)


async def cancel_tasks_in_thread_loop():
    async def run_library():
        task = asyncio.create_task(asyncio.sleep(60))
        return await cancel_other_tasks(), task.cancelled()

    sibling_task = asyncio.create_task(asyncio.sleep(0.01, "finished"))
    return await asyncio.to_thread(asyncio.run, run_library()), await sibling_task


async def cancel_tasks_in_main_loop():
    loop, started = asyncio.get_running_loop(), asyncio.Event()

    async def run_library():
        loop.call_soon_threadsafe(started.set)
        return await asyncio.sleep(0.05, "finished")

    thread_result = loop.run_in_executor(None, asyncio.run, run_library())
    await started.wait()
    return await cancel_other_tasks(), await thread_result


async def leave_task_pending_in_thread_loop():
    log = []

    async def send_later():
        try:
            await asyncio.sleep(0.05)
            log.append("sent")
        finally:
            log.append("ended")

    async def run_library():
        task = asyncio.create_task(send_later())
        await asyncio.sleep(0)
        return task

    task = await asyncio.to_thread(asyncio.run, run_library())
    return list(log), task.cancelled()


async def submit_to_main_loop_from_thread_loop():
    loop, finished = asyncio.get_running_loop(), asyncio.Event()

    async def finish_later():
        await asyncio.sleep(0.05)
        finished.set()

    async def run_library():
        asyncio.run_coroutine_threadsafe(finish_later(), loop)
        await asyncio.sleep(0.01)
        return await cancel_other_tasks()

    cancelled_count = await asyncio.to_thread(asyncio.run, run_library())
    return cancelled_count, await asyncio.wait_for(finished.wait(), 5)


async def cancel_tasks_in_runner():
    def run_library():
        with asyncio.Runner() as runner:
            return runner.run(cancel_other_tasks())

    return await asyncio.to_thread(run_library)


@pytest.mark.parametrize("is_spawned", [True, False], ids=["in a job", "in the scenario"])
@pytest.mark.parametrize(
    "main",
    [
        cancel_tasks_in_thread_loop,
        cancel_tasks_in_main_loop,
        leave_task_pending_in_thread_loop,
        submit_to_main_loop_from_thread_loop,
        cancel_tasks_in_runner,
    ],
)
def test_thread_loop_matches_asyncio(main, is_spawned):
    async def scenario(world):
        return await (world.spawn("job", lambda process: main()) if is_spawned else main())

    run = retrylab.run(scenario)
    assert run.ok, run.message
    assert run.value == asyncio.run(main())
