import json
import re
from pathlib import Path

import pytest

from retrylab.course import LESSONS

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def read_markdown(name):
    cells = json.loads((NOTEBOOKS / f"{name}.ipynb").read_text(encoding="utf-8"))["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")


def get_minutes(lesson):
    return re.search(r"About\s+(\d+)\s+minutes", read_markdown(lesson.notebook))[1]


@pytest.mark.parametrize("lesson", LESSONS[1:], ids=lambda lesson: lesson.number)
def test_start_page_lists_title_and_duration_of_each_lesson(lesson):
    title = f"{lesson.number} · {lesson.title}"
    assert read_markdown(lesson.notebook).startswith(f"# {title}\n")
    row = re.escape(f"| [{title}]({lesson.notebook}.ipynb) |") + rf".*\| {get_minutes(lesson)} \|"
    assert re.search(row, read_markdown("00_start"))


def test_workshop_schedule_totals_120_minutes():
    workshop = read_markdown("00_start").partition("two-hour workshop")[2].partition("###")[0]
    assert sum(map(int, re.findall(r"\| (\d+) \|", workshop))) == 120
    for number, allowed in re.findall(r"\| Lesson (\d+) \| (\d+) \|", workshop):
        assert allowed == get_minutes(LESSONS[int(number)])
