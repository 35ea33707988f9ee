import sqlite3
import sys
from contextlib import closing, suppress

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import retrylab
from retrylab.agents.memory import Memory


@pytest.fixture
def db(tmp_path):
    with closing(sqlite3.connect(tmp_path / "memory.db")) as connection:
        yield connection


@pytest.fixture
def ada(db):
    return Memory(db, "ada")


def get_texts(records):
    return [record.text for record in records]


def test_remember_deduplicates_by_key_not_by_text(ada):
    assert [ada.remember("Took a taxi.", key=key) for key in "aab"] == [True, False, True]
    assert get_texts(ada.recall("taxi")) == ["Took a taxi."] * 2


@pytest.mark.parametrize("other", [{"text": "Rome"}, {"subject": "home"}, {"tags": {"a": "b"}}])
def test_remember_rejects_key_reused_with_different_content(ada, other):
    ada.remember("Oslo", key="k")
    with pytest.raises(ValueError, match="already used for a different"):
        ada.remember(**{"text": "Oslo", "key": "k"} | other)
    assert get_texts(ada.records()) == ["Oslo"]


def test_remember_supersedes_facts_by_timestamp_regardless_of_write_order(ada):
    ada.remember("Lives in Rome.", key="2", subject="home", at=200)
    ada.remember("Lives in Oslo.", key="1", subject="home", at=100)
    assert get_texts(ada.recall("lives in Oslo")) == get_texts(ada.records()) == ["Lives in Rome."]


def test_last_written_fact_supersedes_facts_with_equal_timestamp(ada):
    for city in ("Rome", "Oslo", "Lima"):
        ada.remember(city, key=city, subject="home", at=100)
    assert get_texts(ada.records()) == ["Lima"]


def test_memory_isolates_users(db, ada):
    grace = Memory(db, "grace")
    ada.remember("My rather old passport is A-1.", key="k", subject="passport", at=1)
    for number in range(30):
        grace.remember("passport passport", key=f"g{number}")
    assert grace.remember("Passport G-7.", key="k", subject="passport", at=2)
    assert get_texts(ada.recall("passport", limit=1)) == ["My rather old passport is A-1."]
    grace.forget("k")
    assert get_texts(ada.records()) == ["My rather old passport is A-1."]
    assert Memory(db, "ada' OR '1'='1").recall("passport") == Memory(db, "%").records() == []


def test_forget_erases_all_versions_of_fact_from_file(ada, tmp_path):
    ada.remember("Lives in Trondheim.", key="1", subject="home")
    ada.remember("Lives in Zanzibar.", key="2", subject="home")
    ada.remember("Took a taxi.", key="3")
    ada.forget("2")
    assert not ada.remember("Lives in Trondheim.", key="1", subject="home")
    assert get_texts(ada.records()) == get_texts(ada.recall("lives taxi")) == ["Took a taxi."]
    file_bytes = (tmp_path / "memory.db").read_bytes().lower()
    assert b"taxi" in file_bytes and b"rondheim" not in file_bytes and b"anzibar" not in file_bytes


def test_remember_ignores_forgotten_key(ada):
    ada.forget("k")
    assert not ada.remember("A secret.", key="k") and not ada.records()


def test_memories_persist_across_connections(ada, tmp_path):
    ada.remember("Zoë flies to 東京.", key="k", at=5, tags={"topic": "travel"})
    with closing(sqlite3.connect(tmp_path / "memory.db")) as other:
        (record,) = Memory(other, "ada").recall("zoe")
    assert (record.text, record.at, record.tags) == ("Zoë flies to 東京.", 5, {"topic": "travel"})


def test_recall_ranks_rare_words_first_and_filters_tags_before_limit(ada):
    ada.remember("The hotel has kennels.", key="rare")
    for number in range(5):
        ada.remember(f"Hotel {number}.", key=str(number), tags={"n": str(number)})
    assert ada.recall("a hotel with a kennel")[0].key == "rare"
    assert get_texts(ada.recall("hotel kennel", limit=1, tags={"n": "2"})) == ["Hotel 2."]


@pytest.mark.parametrize("query", ['"taxi', "taxi AND NOT", "text:taxi*", "NEAR(taxi", "taxi\0_"])
def test_recall_escapes_fts5_syntax(ada, query):
    ada.remember("Took a taxi.", key="k")
    assert get_texts(ada.recall(query)) == ["Took a taxi."]


@pytest.mark.parametrize("query", ["", "  ", "?!", "what is the"])
def test_recall_returns_nothing_for_blank_or_stop_word_query(ada, query):
    ada.remember("What is the plan?", key="k")
    assert ada.recall(query) == []


@pytest.mark.parametrize(
    ("operation", "expected_message"),
    [
        (lambda db, ada: Memory(db, None), "user must be a non-blank string"),
        (lambda db, ada: ada.remember("x", key=""), "key must be a non-blank string"),
        (lambda db, ada: ada.remember("x", key="k", at=float("nan")), "Unix time"),
        (lambda db, ada: ada.recall("x", by="magic"), "keywords, vectors, hybrid"),
        (lambda db, ada: ada.recall("x", by="vectors"), "require an embedder"),
        (lambda db, ada: ada.recall("x", limit=-1), "negative"),
    ],
)
def test_memory_rejects_invalid_arguments(db, ada, operation, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        operation(db, ada)


def test_remember_is_idempotent_under_two_network_faults():
    async def run_memory_scenario(world):
        def make_app(process):
            async def store_memory(request):
                return JSONResponse(memory.remember(**await request.json()))

            return Starlette(routes=[Route("/", store_memory, methods=["POST"])])

        with closing(sqlite3.connect(":memory:")) as db:
            memory = Memory(db, "ada")
            world.serve("memory", make_app)
            for text, subject in [("Oslo", "home"), ("taxi", None), ("Rome", "home")]:
                for _ in range(3):
                    with suppress(httpx.TransportError):
                        note = {"text": text, "key": text, "subject": subject}
                        await world.client("memory").post("/", json=note)
                        break
            await world.settle()
            assert get_texts(memory.records()) == ["taxi", "Rome"]

    result = retrylab.explore(run_memory_scenario, faults=["drop-response", "delay", "duplicate"])
    assert result.ok and result.schedules > 30, result.message


def test_recall_ranking_is_independent_of_other_users(db, ada):
    for text in ("hotel one", "hotel two", "taxi three", "other", "other", "other", "other"):
        ada.remember(text, key=str(len(ada.records())))
    expected = ["taxi three", "hotel two", "hotel one"]
    assert get_texts(ada.recall("hotel taxi")) == expected
    for number in range(30):
        Memory(db, "grace").remember("taxi", key=str(number))
    assert get_texts(ada.recall("hotel taxi")) == expected


def read_database_files(directory):
    return b"".join(path.read_bytes() for path in directory.glob("memory.db*")).lower()


def test_forget_erases_text_from_write_ahead_log(db, tmp_path):
    db.execute("PRAGMA journal_mode = WAL")
    ada = Memory(db, "ada")
    ada.remember("Lives in Zanzibar.", key="k")
    assert b"zanzibar" in read_database_files(tmp_path)
    ada.forget("k")
    assert b"zanzibar" not in read_database_files(tmp_path)


def test_forget_raises_while_reader_blocks_checkpoint(db, tmp_path):
    db.executescript("PRAGMA journal_mode = WAL; PRAGMA busy_timeout = 0")
    ada = Memory(db, "ada")
    ada.remember("Lives in Zanzibar.", key="k")
    with closing(sqlite3.connect(tmp_path / "memory.db")) as reader:
        reader.executescript("BEGIN; SELECT * FROM memories")
        with pytest.raises(sqlite3.OperationalError, match="Call forget again"):
            ada.forget("k")
    ada.forget("k")
    assert b"zanzibar" not in read_database_files(tmp_path)


def test_memory_does_not_commit_callers_transaction(db, ada):
    db.execute("CREATE TABLE orders (id)")
    db.execute("INSERT INTO orders VALUES (1)")
    Memory(db, "ada").remember("Took a taxi.", key="k")
    ada.forget("other")
    assert get_texts(ada.recall("taxi")) == ["Took a taxi."]
    db.rollback()
    assert db.execute("SELECT * FROM orders").fetchall() == ada.records() == []


def test_failed_write_leaves_no_open_transaction(db, ada, tmp_path):
    db.execute("PRAGMA busy_timeout = 0")
    with closing(sqlite3.connect(tmp_path / "memory.db")) as reader:
        reader.executescript("BEGIN; SELECT * FROM memories")
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            ada.remember("Took a taxi.", key="k")
    assert not db.in_transaction and ada.records() == []


@pytest.mark.skipif(sys.version_info < (3, 12), reason="autocommit needs Python 3.12")
@pytest.mark.parametrize("autocommit", [False, True])
def test_remember_commits_with_either_autocommit_setting(ada, tmp_path, autocommit):
    with closing(sqlite3.connect(tmp_path / "memory.db", autocommit=autocommit)) as writer:
        Memory(writer, "ada").remember("Took a taxi.", key="k")
    assert get_texts(ada.records()) == ["Took a taxi."]


def test_migration_from_0_1_keeps_memories_and_drops_shared_index(db, ada, tmp_path):
    ada.remember("Lives in Zanzibar.", key="k")
    db.executescript(
        "CREATE VIRTUAL TABLE memory_words USING fts5 (text, tokenize = 'porter unicode61');"
        "INSERT INTO memory_words (rowid, text) SELECT id, text FROM memories;"
    )
    migrated = Memory(db, "ada")
    assert get_texts(migrated.recall("zanzibar")) == ["Lives in Zanzibar."]
    migrated.forget("k")
    assert b"anzibar" not in read_database_files(tmp_path)
