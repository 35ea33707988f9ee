"""Long-term memory in SQLite, with idempotent writes and per-user isolation."""

from __future__ import annotations

import json
import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

if TYPE_CHECKING:
    from retrylab.agents.embeddings import Embedder

__all__ = ["Memory", "Record"]

RecallMethod = Literal["keywords", "vectors", "hybrid"]

_SCHEMA = (
    "PRAGMA secure_delete = ON",
    """CREATE TABLE IF NOT EXISTS memories (
    id INTEGER PRIMARY KEY, user TEXT NOT NULL, key TEXT NOT NULL,
    text TEXT, subject TEXT, at REAL, tags TEXT, model TEXT, vector BLOB,
    UNIQUE (user, key)
)""",
    "CREATE INDEX IF NOT EXISTS memory_subjects ON memories (user, subject, at)",
    # Migration: a file may have a keyword index of all users' text, which `forget` would miss.
    "DROP TABLE IF EXISTS memory_words",
)
# Selects one user's rows, excluding deleted rows and superseded facts.
_CURRENT_RECORDS_QUERY = """
SELECT id, key, text, subject, at, tags FROM memories AS m
WHERE user = ? AND text IS NOT NULL AND (subject IS NULL OR id = (
    SELECT id FROM memories WHERE user = m.user AND subject = m.subject
    ORDER BY at DESC, id DESC LIMIT 1
)) ORDER BY at, id
"""
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an and are as at be by can did do does for from has have he her his how i in is it me "
        "my of on or s she that the their they to was we what when where which who why with you",
    )
)
_RANK_FUSION_CONSTANT = 60
_RERANK_COUNT = 20


@dataclass(frozen=True)
class Record:
    """A stored episode or fact. `at` is its Unix time."""

    key: str
    text: str
    subject: str | None
    """The subject of a fact, or None for an episode."""
    at: float
    tags: dict[str, str]


class Memory:
    """One user's memories in `db`. No method accesses another user's rows.

    Take `user` from the authenticated caller, never from a model's arguments. A write joins the
    caller's open transaction on `db`, and otherwise commits.
    """

    def __init__(self, db: sqlite3.Connection, user: str, embedder: Embedder | None = None) -> None:
        _require_text(user=user)
        self._db, self._user, self._embedder = db, user, embedder
        for statement in _SCHEMA:
            db.execute(statement)
        _commit_implicit_transaction(db)

    def remember(
        self,
        text: str,
        *,
        key: str,
        subject: str | None = None,
        at: float | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> bool:
        """Store `text` as an episode, or a fact about `subject`. Return False if `key` was already
        used.

        `key` is an idempotency key, so a retry adds nothing. The fact with the latest `at`, a Unix
        time, supersedes the others on its subject. Pass `at` if writes can arrive out of order.
        """
        _require_text(text=text, key=key)
        if subject is not None:
            _require_text(subject=subject)
        timestamp = time.time() if at is None else float(at)
        if not np.isfinite(timestamp):
            raise ValueError(f"at must be a finite Unix time, got {at!r}.")
        content = (text, subject, json.dumps(dict(tags or {}), sort_keys=True))
        with _open_savepoint(self._db) as db:
            insert_cursor = db.execute(
                "INSERT OR IGNORE INTO memories (user, key, at, text, subject, tags) "
                "VALUES (?, ?, ?, ?, ?, ?)",
                (self._user, key, timestamp, *content),
            )
            if insert_cursor.rowcount:
                return True
            select_sql = "SELECT text, subject, tags FROM memories WHERE user = ? AND key = ?"
            stored_content = tuple(db.execute(select_sql, (self._user, key)).fetchone())
        if stored_content[0] is not None and stored_content != content:
            raise ValueError(f"key {key!r} was already used for a different memory. Use a new key.")
        return False

    def forget(self, key: str) -> None:
        """Delete the memory stored under `key` and, if it is a fact, all facts on its subject.

        The keys remain as tombstones, so that a delayed retry cannot restore the memories.
        """
        _require_text(key=key)
        parameters = {"user": self._user, "key": key}
        select_ids_sql = """SELECT id FROM memories WHERE user = :user AND (key = :key
            OR subject = (SELECT subject FROM memories WHERE user = :user AND key = :key))"""
        with _open_savepoint(self._db) as db:
            db.execute(
                "INSERT OR IGNORE INTO memories (user, key) VALUES (:user, :key)", parameters
            )
            db.execute(
                "UPDATE memories SET text = NULL, subject = NULL, at = NULL, tags = NULL, "
                f"model = NULL, vector = NULL WHERE id IN ({select_ids_sql})",
                parameters,
            )
        if db.in_transaction:
            return
        # In WAL mode, the database file and the log both keep the text until a checkpoint.
        is_blocked, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_blocked:
            raise sqlite3.OperationalError(
                f"The memory {key!r} is deleted, but another connection blocks the checkpoint "
                "that erases its text from disk. Call forget again."
            )

    def records(self, tags: Mapping[str, str] | None = None) -> list[Record]:
        """Return the episodes and current facts that have all of `tags`, oldest first."""
        return list(self._load_current_records(tags).values())

    def recall(
        self,
        query: str,
        *,
        limit: int = 3,
        by: RecallMethod | None = None,
        rerank: bool = False,
        tags: Mapping[str, str] | None = None,
    ) -> list[Record]:
        """Return up to `limit` records that match `query`, by descending relevance.

        `by` defaults to "hybrid" with an embedder and to "keywords" otherwise. `rerank` reorders
        the top 20 records by comparing them with the query token by token.
        """
        by = by or ("hybrid" if self._embedder else "keywords")
        if by not in get_args(RecallMethod):
            raise ValueError(f"by must be one of {', '.join(get_args(RecallMethod))}, got {by!r}.")
        if limit < 0:
            raise ValueError(f"limit must not be negative, got {limit}.")
        embedder = self._embedder
        if embedder is None and (rerank or by != "keywords"):
            raise ValueError(
                f"Vector search and reranking ({by=}, {rerank=}) require an embedder, but "
                "embedder is None. Use Memory(db, user, Embedder())."
            )
        records = self._load_current_records(tags)
        if not records or not query.strip():
            return []
        rankings = [self._rank_by_keywords(query)] if by != "vectors" else []
        if embedder and by != "keywords":
            rankings.append(self._rank_by_vectors(query, embedder))
        # Reciprocal rank fusion: BM25 and cosine scores are not comparable, but their ranks are.
        scores: dict[int, float] = defaultdict(float)
        for ranking in rankings:
            current_ids = [row_id for row_id in ranking if row_id in records]
            for rank, row_id in enumerate(current_ids, 1):
                scores[row_id] += 1 / (_RANK_FUSION_CONSTANT + rank)
        ranked = [records[row_id] for row_id in _sort_ids_by_score(scores)]
        if embedder and rerank:
            ranked[:_RERANK_COUNT] = sorted(
                ranked[:_RERANK_COUNT], key=lambda record: -embedder.match(query, record.text)
            )
        return ranked[:limit]

    def _load_current_records(self, tags: Mapping[str, str] | None) -> dict[int, Record]:
        """Return the current records that have all of `tags`, by row id."""
        required_tags = (tags or {}).items()
        rows = self._db.execute(_CURRENT_RECORDS_QUERY, (self._user,))
        records = {}
        for row_id, key, text, subject, timestamp, tags_json in rows:
            record = Record(key, text, subject, timestamp, json.loads(tags_json))
            if required_tags <= record.tags.items():
                records[row_id] = record
        return records

    def _rank_by_keywords(self, query: str) -> list[int]:
        """Return the ids of the rows that match `query`, by descending BM25 relevance."""
        words = dict.fromkeys(re.findall(r"\w+", query.lower()))
        # Quote each word, so that it is not parsed as FTS5 syntax.
        terms = " OR ".join(f'"{word}"' for word in words if word not in _STOP_WORDS)
        if not terms:
            return []
        rows = self._db.execute(
            "SELECT id, text FROM memories WHERE user = ? AND text IS NOT NULL", (self._user,)
        )
        # BM25 weighs a word by its frequency in the index, so the index holds one user's rows.
        with closing(sqlite3.connect(":memory:")) as index:
            index.execute("CREATE VIRTUAL TABLE words USING fts5 (text, tokenize = 'porter')")
            index.executemany("INSERT INTO words (rowid, text) VALUES (?, ?)", rows.fetchall())
            search = "SELECT rowid FROM words WHERE words MATCH ? ORDER BY bm25(words), rowid DESC"
            return [row_id for (row_id,) in index.execute(search, (terms,))]

    def _rank_by_vectors(self, query: str, embedder: Embedder) -> list[int]:
        """Return row ids by descending cosine similarity to `query`.

        Missing vectors are computed here, so that a write never needs the embedding model.
        """
        parameters = self._user, embedder.name
        unembedded_rows = self._db.execute(
            "SELECT id, text FROM memories WHERE user = ? AND text IS NOT NULL AND model IS NOT ?",
            parameters,
        ).fetchall()
        updates = [
            (embedder.name, embedder.embed(text).astype("<f4").tobytes(), row_id)
            for row_id, text in unembedded_rows
        ]
        with _open_savepoint(self._db) as db:
            db.executemany(
                "UPDATE memories SET model = ?, vector = ? WHERE id = ? AND text IS NOT NULL",
                updates,
            )
        query_vector = embedder.embed(query)
        rows = db.execute(
            "SELECT id, vector FROM memories WHERE user = ? AND text IS NOT NULL AND model = ?",
            parameters,
        )
        similarities = {
            row_id: float(np.frombuffer(vector, "<f4") @ query_vector) for row_id, vector in rows
        }
        return _sort_ids_by_score(similarities)


def _sort_ids_by_score(scores: Mapping[int, float]) -> list[int]:
    """Return the row ids in `scores` by descending score, with ties ordered newest first."""
    return sorted(scores, key=lambda row_id: (-scores[row_id], -row_id))


@contextmanager
def _open_savepoint(db: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    """Run a block in a savepoint on `db`. Its release commits unless a transaction was open."""
    is_nested = db.in_transaction
    db.execute("SAVEPOINT memory")
    try:
        yield db
        db.execute("RELEASE memory")
    except BaseException:
        if db.in_transaction:  # Some errors roll the transaction back themselves.
            db.execute("ROLLBACK TO memory" if is_nested else "ROLLBACK")
        raise
    _commit_implicit_transaction(db)


def _commit_implicit_transaction(db: sqlite3.Connection) -> None:
    """Commit if `db` has `autocommit=False` (Python 3.12), where a transaction is always open."""
    if getattr(db, "autocommit", None) is False:
        db.commit()


def _require_text(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, str) or not value.strip():
            raise ValueError(f"{name} must be a non-blank string, got {value!r}.")
