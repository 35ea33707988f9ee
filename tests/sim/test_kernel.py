"""Tests of the simulator inside a real Jupyter kernel."""

import time

from jupyter_client.manager import start_new_kernel

LONG_SEARCH = """
import asyncio, logging, time, retrylab

async def scenario(world):
    async def main(process):
        logging.FileHandler({flag!r}).close()  # A log outlives its run.
        for number in range(200):
            try:
                await process.effect("work", number=number)
            except:
                pass
    await world.spawn("agent", main)

retrylab.explore(scenario, max_faults=3)
"""


def test_kernel_interrupt_aborts_search_and_next_cell_executes(tmp_path, default_sigint_handler):
    flag = tmp_path / "started"
    manager, client = start_new_kernel()
    try:
        client.execute(LONG_SEARCH.format(flag=str(flag)), stop_on_error=False)
        for _ in range(1200):
            if flag.exists():
                break
            time.sleep(0.05)
        manager.interrupt_kernel()
        # A kernel that started slowly may still send replies to earlier kernel_info requests.
        while (reply := client.get_shell_msg(timeout=60))["msg_type"] != "execute_reply":
            pass
        assert reply["content"].get("ename") == "KeyboardInterrupt", reply["content"]
        (line,) = reply["content"]["traceback"]
        assert line.startswith("Stopped after") and line.endswith("no verdict.")

        follow_up_code = (
            "await asyncio.sleep(0.01); time.sleep(0.01); assert retrylab.run(scenario).ok"
        )
        assert client.execute(follow_up_code, reply=True, timeout=60)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
