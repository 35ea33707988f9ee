"""Tests of scripts/notebooks.py, with a real kernel and nbval."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat

import notebooks
from retrylab.course.checking import progress

ROOT = Path(__file__).resolve().parent.parent
SOURCE = """\
from IPython.display import HTML
print("charged <twice>")
display(HTML("<b>Broke</b>"))
6 * 7"""


def test_run_notebook_collapses_prediction_output_and_nbval_still_compares_it(tmp_path):
    path = tmp_path / "lesson.ipynb"
    cells = [
        nbformat.v4.new_code_cell(source, metadata={"tags": ["prediction"]})
        for source in (SOURCE, "print('right')", "'right'")
    ]
    plain = nbformat.v4.new_code_cell("print('in the open')")
    nbformat.write(nbformat.v4.new_notebook(cells=[*cells, plain]), path)
    subprocess.run([sys.executable, ROOT / "scripts/notebooks.py", "run", path], check=True)

    saved = nbformat.read(path, as_version=4)
    nbformat.validate(saved)
    (collapsed,) = saved.cells[0].outputs
    outside, inside = collapsed.data["text/html"].split("</summary>")
    assert (
        outside.startswith("<details><summary") and "Predict first" in collapsed.data["text/plain"]
    )
    assert inside == "<pre>charged &lt;twice&gt;\n</pre><b>Broke</b><pre>42</pre></details>"
    assert saved.cells[3].outputs[0].text == "in the open\n"

    for cell in saved.cells[1:3]:
        cell.source = cell.source.replace("right", "wrong")
    path.write_text(json.dumps(saved), encoding="utf-8")
    shutil.copy(ROOT / "conftest.py", tmp_path)
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "-q", path.name]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "2 failed, 2 passed" in result.stdout
    assert "Cell 1" in result.stdout and "Cell 2" in result.stdout


def test_normalise_notebook_removes_author_progress(tmp_path):
    data, metadata = progress(tmp_path)._repr_mimebundle_()
    output = nbformat.v4.new_output("display_data", data, metadata=metadata)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=[output])])
    notebooks.normalise_notebook(notebook)
    [saved] = notebook.cells[0].outputs
    assert (saved.data, saved.metadata) == ({"text/plain": notebooks.NO_PROGRESS}, {})
