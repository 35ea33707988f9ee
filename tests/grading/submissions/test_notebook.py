import json

import pytest

from retrylab.grading.submissions.notebook import MAX_FILE_MB, UnreadableFileError, read_document

CODE = "größe = 1\nx = 2\n"
V4 = json.dumps({"cells": [{"cell_type": "code", "source": CODE}]}, indent=1, ensure_ascii=False)
V3 = json.dumps({"worksheets": [{"cells": [{"cell_type": "code", "input": [CODE]}]}]})

SPELLINGS = {
    "plain.ipynb": V4.encode(),
    "bom.ipynb": V4.encode("utf-8-sig"),
    "powershell.ipynb": V4.encode("utf-16"),
    "crlf.ipynb": V4.replace("\n", "\r\n").replace("\\n", "\\r\\n").encode(),
    "old.ipynb": V3.encode(),
    "SHOUTED.IPYNB": V4.encode(),
    "download.ipynb.json": V4.encode(),
    "no_suffix": V4.encode(),
    "notebook_renamed.py": V4.encode(),
    "script.py": CODE.encode(),
    "windows.py": CODE.replace("\n", "\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_read_document_decodes_equivalent_encodings_identically(name, tmp_path):
    (tmp_path / name).write_bytes(SPELLINGS[name])
    assert [cell.source for cell in read_document(tmp_path / name).cells] == [CODE]


def test_read_document_numbers_all_cells_and_returns_only_code_cells(tmp_path):
    cells = [
        {"cell_type": "markdown", "source": "x = 1"},
        {"cell_type": "raw", "source": "x = 2"},
        {"cell_type": "code", "source": "1/0", "outputs": [{"ename": "ZeroDivisionError"}]},
    ]
    (tmp_path / "a.ipynb").write_text(json.dumps({"cells": cells}))
    (cell,) = read_document(tmp_path / "a.ipynb").cells
    assert (cell.label, cell.exception_name) == ("cell 3", "ZeroDivisionError")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (V4[:40], "truncated"),
        ("[1, 2]", "not a notebook"),
        ('{"cells": [3]}', "not a notebook"),
        ("<!DOCTYPE html>", "web page"),
        ("{\n<<<<<<< HEAD\n", "conflict markers"),
        ("[" * 100_000, "not a notebook"),
    ],
    ids=range(7),
)
def test_invalid_notebook_is_rejected_with_cause(content, cause, tmp_path):
    (tmp_path / "a.ipynb").write_text(content, encoding="utf-8")
    with pytest.raises(UnreadableFileError, match=f"a.ipynb .*{cause}"):
        read_document(tmp_path / "a.ipynb")


def test_oversized_file_is_rejected_before_reading(tmp_path, monkeypatch):
    with (tmp_path / "a.ipynb").open("wb") as file:
        file.truncate((MAX_FILE_MB + 1) * 10**6)
    monkeypatch.setattr(type(tmp_path), "read_bytes", lambda _: pytest.fail("it was read"))
    with pytest.raises(UnreadableFileError, match=f"the limit is {MAX_FILE_MB} MB"):
        read_document(tmp_path / "a.ipynb")
