"""Measure how long `retrylab.check(charge_once)` takes, including rendering its card."""

import sys
import time
from collections.abc import Iterator
from statistics import median

from answers import IMPORTS, NEW_KEY_PER_ATTEMPT, make_correct_answer
from measuring import ROOT, Row, measure_command, print_table

ROUNDS = 7
ANSWERS = {"wrong": NEW_KEY_PER_ATTEMPT, "correct": make_correct_answer()}


def time_first_check(kind: str) -> float:
    """Return the seconds of the first check in a new IPython shell, including its imports."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config(HistoryManager={"hist_file": ":memory:"}))
    for cell in (f"{IMPORTS}\nimport retrylab\nfrom retrylab import views", ANSWERS[kind]):
        shell.run_cell(cell, store_history=True).raise_error()
    start_time = time.perf_counter()
    shell.run_cell("card = retrylab.check(charge_once)", store_history=True).raise_error()
    shell.display_formatter.format(shell.user_ns["card"])
    seconds = time.perf_counter() - start_time
    assert shell.user_ns["card"].status == ("passed" if kind == "correct" else "failed")
    return seconds


def run_benchmark() -> Iterator[Row]:
    # An answer runs in a copy of its directory, so use the same directory as a learner.
    directory = ROOT / "exercises"
    for kind in ANSWERS:
        times = []
        for _ in range(ROUNDS):
            result = measure_command(sys.executable, __file__, kind, cwd=directory)
            times.append(float(result.output))
        yield Row(f"`check(charge_once)`, a {kind} answer", f"{median(times):.2f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(time_first_check(sys.argv[1]))
    else:
        print_table(run_benchmark())
