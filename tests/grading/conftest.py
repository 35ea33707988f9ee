import json
from pathlib import Path

import pytest

from retrylab.grading.exercises.catalog import load_entries

DATA = Path(__file__).parent / "data"


@pytest.fixture(scope="session")
def shop_entries():
    """Return the catalog entries of a small instructor checks file, by name."""
    return {entry.name: entry for entry in load_entries([DATA / "shop_exercises.py"])}


@pytest.fixture(scope="session")
def correct_source():
    """Return source code with a correct answer to each of `shop_entries`."""
    return (DATA / "shop_answers.py").read_text(encoding="utf-8")


@pytest.fixture
def save_notebook(tmp_path):
    """Return a function `(path, *cells)` that writes a notebook without metadata in `tmp_path`."""

    def save_notebook(name, *sources, markdown=""):
        cells = [{"cell_type": "code", "source": text.splitlines(True)} for text in sources]
        cells += [{"cell_type": "markdown", "source": markdown}]
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"cells": cells}, ensure_ascii=False), encoding="utf-8")
        return path

    return save_notebook
