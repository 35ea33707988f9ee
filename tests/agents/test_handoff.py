from datetime import UTC, datetime, timedelta

import pytest
from pydantic import ValidationError

from retrylab.agents.handoff import Action, Decision, Handoff, review

A, B, C = (Action(key=key, arguments={"cents": 1}) for key in "abc")
NOTE = Handoff(
    task="trip",
    decided=[Decision(text="Fly", assumes={"city": "Oslo"})],
    done=[A],
    unsure=[B],
    remaining=[C],
)


async def review_with_state(note=NOTE, city="Oslo", **states):
    async def get_action_state(action):
        state = states.get(action.key, "absent")
        if isinstance(state, Exception):
            raise state
        return state

    async def read_fact(name):
        return {"city": city}[name]

    return await review(note, look=get_action_state, read=read_fact)


async def test_review_uses_looked_up_state_instead_of_notes_state():
    result = await review_with_state(c="done")
    assert (result.done, result.to_do, result.conflicts) == ([C], [A, B], [])


async def test_review_reports_expired_note_changed_fact_and_undone_action():
    expired_note = NOTE.model_copy(update={"written_at": datetime.now(UTC) - timedelta(days=8)})
    result = await review_with_state(expired_note, city="Rome", a="undone")
    age, fact, undone = result.conflicts
    assert "too old" in age and "now 'Rome'" in fact and undone.startswith("a was done")
    assert A not in result.to_do


@pytest.mark.parametrize(("state", "error"), [(TimeoutError(), TimeoutError), (False, ValueError)])
async def test_review_raises_on_failed_or_invalid_lookup(state, error):
    with pytest.raises(error):
        await review_with_state(b=state)


def test_handoff_round_trips_through_json():
    assert Handoff.model_validate_json(NOTE.model_dump_json()) == NOTE


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"format": 2}, "format"),
        ({"remainder": []}, "remainder"),
        ({"written_at": "2026-01-01T09:00:00"}, "timezone"),
        ({"remaining": [A]}, "got key 'a' 2 times"),
    ],
)
def test_handoff_rejects_invalid_fields(overrides, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        Handoff.model_validate(NOTE.model_dump() | overrides)
