"""Regenerate the committed notebooks.

python scripts/notebooks.py run PATH...   run in place; a solution also regenerates its exercise
python scripts/notebooks.py exercises     regenerate all of exercises/ from solutions/
"""

import argparse
import hashlib
import json
import os
import sys
from html import escape
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError

from retrylab.course import LESSONS
from retrylab.course.progress import GRADES_METADATA_KEY
from retrylab.grading.handout import AuthoringError, build_student_notebook, serialize_notebook

ROOT = Path(__file__).resolve().parent.parent
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
PREDICTION_SUMMARY = "Predict first, then run this cell. Or open this for the saved result."
NO_PROGRESS = "Run this cell to see how far you have got, and where to go on."
METADATA = {
    "kernelspec": {
        "display_name": "Python 3 (ipykernel)",
        "language": "python",
        "name": "python3",
    },
    "language_info": {"file_extension": ".py", "name": "python", "pygments_lexer": "ipython3"},
}


class NotebookError(Exception):
    pass


def run_notebook(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook,
        kernel_name="python3",
        timeout=600,
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
        resources={"metadata": {"path": path.parent}},
    )
    client.execute(env=os.environ | {"RETRYLAB_PROGRESS": "0"})
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr":
                raise NotebookError(
                    "Cells must not write to stderr. Cell source and stderr output:\n"
                    f"{cell.source}\n\n{output.text}"
                )
    normalise_notebook(notebook)
    path.write_text(nbformat.writes(notebook) + "\n", encoding="utf-8", newline="\n")


def normalise_notebook(notebook: nbformat.NotebookNode) -> None:
    """Remove data from `notebook` that varies between runs or machines, or needs a live kernel."""
    notebook.metadata = nbformat.from_dict(METADATA)
    notebook.nbformat_minor = 5
    ids: set[str] = set()
    for cell in notebook.cells:
        cell.id = cell.source
        while (digest := hashlib.sha256(cell.id.encode()).hexdigest()[:8]) in ids:
            cell.id = digest
        cell.id = digest
        ids.add(digest)
        cell.metadata = {
            key: cell.metadata[key] for key in ("jupyter", "tags") if cell.metadata.get(key)
        }
        for output in cell.get("outputs", []):
            # Without a kernel the widget view shows "model not found". Keep only the HTML.
            output.get("data", {}).pop(WIDGET_VIEW, None)
            if GRADES_METADATA_KEY in output.get(
                "metadata", {}
            ):  # Do not ship the author's progress.
                output.update(data={"text/plain": NO_PROGRESS}, metadata={})
        if "prediction" in cell.metadata.get("tags", []) and cell.get("outputs"):
            cell.outputs = [collapse_outputs(cell.outputs)]


def collapse_outputs(outputs: list[nbformat.NotebookNode]) -> nbformat.NotebookNode:
    """Wrap `outputs` in a single collapsed `<details>` output, which running the cell replaces.

    JupyterLab's native collapsed output shows its first line, and GitHub ignores it. `<details>`
    works in both, even in an untrusted notebook. The text outputs are kept in the metadata, where
    `conftest.py` reads them for nbval.
    """
    body = "".join(map(render_output, outputs))
    for output in outputs:
        for mime_type in ("text/html", "image/png", "image/svg+xml"):
            output.get("data", {}).pop(mime_type, None)
    html = (
        f'<details><summary style="cursor:pointer">{PREDICTION_SUMMARY}</summary>{body}</details>'
    )
    data = {"text/html": html, "text/plain": PREDICTION_SUMMARY}
    return nbformat.v4.new_output("display_data", data, metadata={"folded": outputs})


def render_output(output: nbformat.NotebookNode) -> str:
    if output.output_type == "stream":
        return f"<pre>{escape(output.text)}</pre>"
    if output.output_type == "error":
        return f"<pre>{escape(f'{output.ename}: {output.evalue}')}</pre>"
    if "text/html" in output.data:
        return output.data["text/html"]
    text = escape(output.data.get("text/markdown") or output.data["text/plain"])
    if "image/png" in output.data:
        return f'<img alt="{text}" src="data:image/png;base64,{output.data["image/png"].strip()}">'
    return f"<pre>{text}</pre>"


def generate_exercise(solution: Path) -> None:
    answers = [name for lesson in LESSONS for name in lesson.exercises]
    starter = build_student_notebook(json.loads(solution.read_text(encoding="utf-8")), answers)
    target = ROOT / "exercises" / solution.name
    target.write_text(serialize_notebook(starter), encoding="utf-8", newline="\n")
    print("wrote", target.relative_to(ROOT))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run").add_argument("paths", nargs="+", type=Path)
    commands.add_parser("exercises")
    arguments = parser.parse_args()
    should_run = arguments.command == "run"
    for path in arguments.paths if should_run else sorted(ROOT.glob("solutions/*.ipynb")):
        try:
            if should_run:
                run_notebook(path.resolve())
                print("ran", path)
            if path.resolve().parent == ROOT / "solutions":
                generate_exercise(path)
        except (
            AuthoringError,
            CellExecutionError,
            CellTimeoutError,
            NotebookError,
            OSError,
        ) as error:
            sys.exit(f"{path}: {error}")


if __name__ == "__main__":
    main()
