import asyncio

import fakeredis
import pytest

from retrylab.agents.notes import Notes

VALUES = {"where": 'it\'s "€" $.x', "1st-try": None, "facts": {"a": [1, 2.5, {}]}, "none": []}


async def test_concurrent_writes_to_different_fields_are_all_stored(db):
    assert await Notes(db, "case").read() == {}
    await asyncio.gather(*(Notes(db, "case").write(*pair) for pair in VALUES.items()))
    assert await Notes(db, "case").read() == VALUES
    assert await Notes(db, "another").read() == {}


async def test_write_replaces_entire_field(db):
    notes = Notes(db, "case")
    await notes.write("facts", {"a": 1})
    await notes.write("facts", {"b": 2})
    assert await notes.read() == {"facts": {"b": 2}}


async def test_notes_use_json_document_if_server_supports_json():
    db = fakeredis.FakeAsyncRedis(decode_responses=True)
    await Notes(db, "case").write("n", 1)
    assert await db.json().get("notes:v1:case") == {"n": 1}


async def test_notes_keep_existing_hash_storage(db):
    await db.hset("notes:v1:case", "a", "1")
    await Notes(db, "case").write("b", [2])
    assert await Notes(db, "case").read() == {"a": 1, "b": [2]}
    assert await db.hgetall("notes:v1:case") == {"a": "1", "b": "[2]"}


@pytest.mark.parametrize("field", ["", "a.b", "*", "a']"])
async def test_write_rejects_invalid_field_name(db, field):
    with pytest.raises(ValueError, match="field must match"):
        await Notes(db, "case").write(field, 1)


async def test_resent_write_does_not_overwrite_later_write(db, connect_client):
    execute_command = db.execute_command

    async def send_command_twice(*arguments, **options):
        await execute_command(*arguments, **options)
        await Notes(connect_client(), "case").write("status", "closed")
        return await execute_command(*arguments, **options)

    db.execute_command = send_command_twice
    await Notes(db, "case").write("status", "open")
    assert await Notes(connect_client(), "case").read() == {"status": "closed"}
