import asyncio

import retrylab
from retrylab import views


def test_trimmed_keeps_events_between_start_and_end():
    async def run_timed_scenario(world):
        for text in ["early", "kept", "late"]:
            world.note(text)
            await asyncio.sleep(10)

    run = views.trimmed(retrylab.run(run_timed_scenario), start=5, end=15)
    assert [event.text for event in run.trace] == ["kept"]


def test_trimmed_preserves_effect_numbers():
    async def main(process):
        for _ in range(2):
            await process.effect("mail")
            await asyncio.sleep(10)

    run = retrylab.run(lambda world: world.spawn("agent", main))
    text = repr(views.trimmed(views.trimmed(run, start=5), hide=["note"]))
    assert "mail #2" in text and "mail #1" not in text
