import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from retrylab.agents.embeddings import Embedder, Unavailable
from retrylab.agents.memory import Memory

ROOT = Path(__file__).parents[2]
DATA = json.loads((ROOT / "notebooks/appendix/12_memories.json").read_bytes())
METHODS = {
    "keywords": {"by": "keywords"},
    "vectors": {"by": "vectors"},
    "hybrid": {"by": "hybrid"},
    "hybrid, reranked": {"by": "hybrid", "rerank": True},
}


@pytest.fixture(scope="module")
def embedder():
    try:
        return Embedder()
    except Unavailable as error:
        if os.environ.get("CI", "").lower() not in ("", "0", "false"):
            raise
        pytest.skip(str(error))


@pytest.fixture
def db():
    with closing(sqlite3.connect(":memory:")) as connection:
        yield connection


class NoisyEmbedder:
    """An embedder with added noise, much larger than another processor's rounding error."""

    def __init__(self, embedder):
        self.name, self.embedder, self.rng = "noisy", embedder, np.random.default_rng(0)

    def embed(self, text):
        return self.embedder.embed(text) + self.rng.normal(0, 1e-5, 384)

    def match(self, query, text):
        return self.embedder.match(query, text) + self.rng.normal(0, 1e-5)


@pytest.mark.parametrize(
    "wrap", [lambda embedder: embedder, NoisyEmbedder], ids=["exact", "rounding errors"]
)
def test_documented_recall_table_matches_measurement(embedder, db, wrap):
    memory = Memory(db, "ada", wrap(embedder))
    for entry in DATA["memories"]:
        memory.remember(entry["text"], key=entry["key"])
    doc_text = (ROOT / "docs/memory-and-guardrails.md").read_text(encoding="utf-8")
    for method, options in METHODS.items():
        cells = []
        for kind in ("same words", "other words", "codes", None):
            top_one_count = top_three_count = 0
            for question in DATA["questions"]:
                if kind in (None, question["kind"]):
                    keys = [record.key for record in memory.recall(question["text"], **options)]
                    top_one_count += keys[:1].count(question["answer"])
                    top_three_count += keys.count(question["answer"])
            cells.append(f"{top_one_count} / {top_three_count}")
        assert re.search(rf"^\| {method} \| (.*) \|$", doc_text, re.M)[1].split(" | ") == cells


@pytest.mark.parametrize("options", list(METHODS.values())[1:], ids=list(METHODS)[1:])
def test_vector_recall_embeds_missing_rows_and_returns_only_users_current_records(
    embedder, db, options
):
    offline = Memory(db, "ada")
    offline.remember("I love going by boat.", key="1", subject="boats")
    offline.remember("Ferries make me seasick.", key="2", subject="boats")
    offline.remember("Receipts are due in May.", key="3")
    grace, ada = Memory(db, "grace", embedder), Memory(db, "ada", embedder)
    grace.remember("Shall we go by boat?", key="g")
    assert [record.key for record in grace.recall("Shall we go by boat?", **options)] == ["g"]
    assert [record.key for record in ada.recall("Shall we go by boat?", **options)] == ["2", "3"]
    ada.forget("2")
    assert [record.key for record in ada.recall("Shall we go by boat?", **options)] == ["3"]


def test_embed_returns_unit_vector_for_any_text(embedder):
    for text in ("", "東京 🚢", "word " * 2000):
        assert np.linalg.norm(embedder.embed(text)) == pytest.approx(1, abs=1e-4)


def test_embedder_reports_install_command_if_extra_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(Unavailable, match='%pip install .*"onnxruntime"'):
        Embedder()


def test_embedder_reports_missing_or_corrupt_model_files(require_dependency, tmp_path):
    require_dependency(module="onnxruntime")
    with pytest.raises(Unavailable, match="must contain the file onnx/model.onnx"):
        Embedder(tmp_path)
    (tmp_path / "onnx").mkdir()
    for name in ("onnx/model.onnx", "tokenizer.json"):
        (tmp_path / name).write_text("half a download")
    with pytest.raises(Unavailable, match="could not be read"):
        Embedder(tmp_path)


def test_embedder_fails_fast_offline_with_telemetry_disabled(require_dependency, tmp_path):
    require_dependency(module="onnxruntime")
    code = """
from huggingface_hub import constants
from retrylab.agents.embeddings import Embedder, Unavailable
try:
    Embedder()
except Unavailable as error:
    print(error, constants.HF_HUB_DISABLE_TELEMETRY)
"""
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        env = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "",
        }
        completed_process = subprocess.run(
            [sys.executable, "-c", code], env=env, capture_output=True, text=True
        )
    assert "Retry" not in completed_process.stderr
    assert completed_process.stdout.endswith("the network connection. True\n"), (
        completed_process.stderr
    )
