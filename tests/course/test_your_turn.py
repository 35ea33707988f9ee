"""Tests that each "Your turn" cell fails unmodified, and passes with the correct fix."""

from pathlib import Path

import pytest
from your_turn import FIX_BY_LESSON, read_your_turn_cells

CELLS = read_your_turn_cells(Path(__file__).resolve().parents[2])

# Each value is (message as shipped, incorrect fixes).
EXPECTED_FAILURES = {
    "01": (
        "Ada was told 'not charged', which is false",
        ['outcomes[0] == "ConnectError"', "False", '"ReadTimeout" not in outcomes'],
    ),
    "02": (
        "She got ['hotels.md', 'hotels.md', 'meals.md']",
        ["hit_counts.total(); hit_counts[0] += 1"],
    ),
    "03": (
        "One call sent 15 requests",
        [
            "[], [1, 2, 4, 8]",
            "[], [1, 2]",
            "[0.5, 1], [4]",
            "[], []; return None",
            "[], []; return await send()",
        ],
    ),
    "04": ("Order 1041 was charged twice", ["return repr(order)", "return str(uuid.uuid1())"]),
    "05": (
        "Nobody sent the report",
        ["return True", FIX_BY_LESSON["05"].new.replace("uuid.uuid4().hex", '"mine"')],
    ),
    "06": ("record is gone", ["return 0"]),
    "07": (
        "out: File exists",
        ["mkdir -p out && echo v2 >> out/version", "mkdir out && echo v2 > out/version"],
    ),
    "08": ("It took effect twice", ['kind="stateless-write"']),
    "09": (
        "expired after 60 s",
        [
            "await asyncio.sleep(seconds); await harness.keep_alive(session)",
            "for _ in range(seconds): await asyncio.sleep(1); await harness.keep_alive(session)",
            "await asyncio.sleep(1)",
        ],
    ),
}


def test_every_reference_fix_has_one_your_turn_cell():
    assert [cell.lesson for cell in CELLS] == list(FIX_BY_LESSON)


@pytest.mark.parametrize("cell", CELLS, ids=lambda cell: cell.lesson)
def test_your_turn_cell_passes_only_with_correct_fix(cell):
    fix = FIX_BY_LESSON[cell.lesson]
    expected_message, wrong_fixes = EXPECTED_FAILURES[cell.lesson]
    shipped = cell.evaluate_source(cell.source)
    assert shipped.status == "broke" and expected_message in shipped.message
    assert cell.evaluate_source(cell.source.replace(fix.old, fix.new)).status == "held"
    for wrong_fix in wrong_fixes:
        source = cell.source.replace(fix.old, wrong_fix)
        assert cell.evaluate_source(source).status == "broke", wrong_fix
