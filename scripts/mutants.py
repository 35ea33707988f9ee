"""Mutation-test the exercise checks and the "Your turn" cells against their reference solutions.

Each mutmut mutation of the marked code in solutions/, and of each fix in your_turn.py, is graded. A
mutant that passes must be listed in tests/course/mutants/lessonNN.toml, with the reason why it
satisfies the contract.
"""

import argparse
import ast
import gc
import json
import logging
import multiprocessing
import os
import re
import signal
import sys
import time
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import libcst
from libcst.metadata import MetadataWrapper, PositionProvider
from mutmut.mutation.mutators import mutation_operators
from your_turn import FIX_BY_LESSON, YourTurnCell, read_your_turn_cells

from retrylab.course import catalog
from retrylab.grading.execution.evaluator import grade_document
from retrylab.grading.exercises.catalog import CatalogEntry, CatalogError, select_entries
from retrylab.grading.submissions.notebook import Document

ROOT = Path(__file__).resolve().parent.parent
# Redundant: every string is already mutated to "XXtextXX".
EXCLUDED_OPERATORS = ("string.lower", "string.upper")
# Exit codes of a mutant's process. SIGPROF kills one that exceeds its CPU time limit.
SURVIVED, KILLED, TIMED_OUT = 10, 11, -signal.SIGPROF
# The selector of all "Your turn" cells, and the name of their tables in the equivalents files.
YOUR_TURN = "your_turn"


class MutationError(Exception):
    pass


@dataclass(frozen=True)
class Target:
    """A correct source, its mutants, and the check that must reject them."""

    name: str
    lesson: str
    source: str
    mutants: dict[str, str]
    """Maps the word diff of each mutant to its source."""
    find_failure: Callable[[str], str | None]
    """Returns the failure message of a source, or None if it passes."""

    @property
    def label(self) -> str:
        return f"{self.name}_{self.lesson}" if self.name == YOUR_TURN else self.name


def create_exercise_target(entry: CatalogEntry, root: Path) -> Target:
    """Return the target for the solution of `entry` in the repository at `root`."""
    *setup_cells, source = read_solution_cells(entry, root)
    exercise = entry.load_exercise()

    def find_failure(answer: str) -> str | None:
        verdict = grade_document(exercise, Document.from_sources(*setup_cells, answer))
        return None if verdict.passed else verdict.message

    solution_ranges = [
        range(source.count("\n", 0, match.start()) + 1, source.count("\n", 0, match.end()) + 1)
        for match in re.finditer(r"(?s)BEGIN SOLUTION.*?END SOLUTION", source)
    ]
    mutants = generate_mutants(source, solution_ranges)
    return Target(entry.name, entry.lesson, source, mutants, find_failure)


def create_your_turn_target(cell: YourTurnCell) -> Target:
    """Return the target for the function or assignment of `cell` that the learner must fix."""
    fix = FIX_BY_LESSON.get(cell.lesson)
    if fix is None or fix.old not in cell.source:
        raise MutationError(
            f'your_turn.py has no fix that matches "Your turn" in {cell.path.name}.'
        )
    source = cell.source.replace(fix.old, fix.new)
    fix_line = cell.source.count("\n", 0, cell.source.index(fix.old)) + 1
    module = ast.parse(source)
    functions = [
        n for n in ast.walk(module) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)
    ]
    # ast.walk is breadth-first, so the last match is the innermost function.
    *_, statement = (n for n in [*module.body, *functions] if fix_line in get_line_range(n))

    def find_failure(answer: str) -> str | None:
        try:
            result = cell.evaluate_source(answer)
        except Exception as error:
            return repr(error)
        return None if result.ok else result.message

    mutants = generate_mutants(source, [get_line_range(statement)])
    mutants["an empty answer"] = build_empty_answer(module, statement)
    return Target(YOUR_TURN, cell.lesson, source, mutants, find_failure)


def get_line_range(statement: ast.stmt) -> range:
    """Return the line numbers of `statement`, including its decorators."""
    first_node, *_ = [*getattr(statement, "decorator_list", []), statement]
    return range(first_node.lineno, statement.end_lineno + 1)


def build_empty_answer(module: ast.Module, statement: ast.stmt) -> str:
    """Set the body of `statement` to `pass`, or its value to "", and unparse its `module`."""
    if isinstance(statement, ast.Assign):
        statement.value = ast.Constant("")
    else:
        statement.body = [ast.Pass()]
    return ast.unparse(module)


def generate_mutants(cell: str, solution_ranges: list[range]) -> dict[str, str]:
    """Return each mutant of the lines `solution_ranges` of `cell`, keyed by its word diff."""
    wrapper = MetadataWrapper(libcst.parse_module(cell))
    positions = wrapper.resolve(PositionProvider)
    sources = dict.fromkeys(
        wrapper.module.deep_replace(node, changed).code
        for node in sorted(
            positions, key=lambda n: (positions[n].start.line, positions[n].start.column)
        )
        if any(positions[node].start.line in lines for lines in solution_ranges)
        for kind, name, operator in mutation_operators
        if isinstance(node, kind) and name not in EXCLUDED_OPERATORS
        for changed in operator(node)
    )
    sources_by_change = {}
    seen = Counter[str]()
    for source in sources:
        change = format_word_diff(cell, source)
        seen[change] += 1
        sources_by_change[change if seen[change] == 1 else f"{change} #{seen[change]}"] = source
    return sources_by_change


def format_word_diff(old: str, new: str) -> str:
    """Return a one-line word diff from `old` to `new`, without comments.

    Example: `for attempt in range([-6-]{+7+}):`.
    """

    def split_tokens(lines: list[str]) -> list[str]:
        return re.findall(
            r"\d+\.\d+|\w+|[<>=!*]+|.", " ".join(line.split("  # ")[0].strip() for line in lines)
        )

    _, removed, added, _ = split_at_difference(old.split("\n"), new.split("\n"))
    return "{}[-{}-]{{+{}+}}{}".format(
        *map("".join, split_at_difference(split_tokens(removed), split_tokens(added)))
    )


def split_at_difference(old: list[str], new: list[str]) -> tuple[list[str], ...]:
    """Return the common prefix, the differing parts of `old` and `new`, and the common suffix."""
    head = len(os.path.commonprefix([old, new]))
    tail = len(os.path.commonprefix([old[head:][::-1], new[head:][::-1]]))
    end = len(old) - tail
    return old[:head], old[head:end], new[head : len(new) - tail], old[end:]


def read_solution_cells(entry: CatalogEntry, root: Path) -> list[str]:
    """Return the solution's code cells, up to the one that defines the answer of `entry`."""
    notebook = json.loads((root / "solutions" / f"{entry.notebook}.ipynb").read_bytes())
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    for number, cell in enumerate(cells, 1):
        if f"def {entry.name}(" in cell and "BEGIN SOLUTION" in cell:
            return cells[:number]
    raise MutationError(f"No cell of {entry.notebook} has a marked solution of {entry.name}.")


def load_equivalent_changes(target: Target, root: Path) -> set[str]:
    path = root / "tests" / "course" / "mutants" / f"lesson{target.lesson}.toml"
    try:
        records = tomllib.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    except tomllib.TOMLDecodeError as error:
        raise MutationError(f"{path.name} is not valid TOML: {error}") from None
    names = {other.name for other in select_entries(catalog(), [target.lesson], [])}
    for name, groups in records.items():
        if name not in {*names, YOUR_TURN}:
            raise MutationError(f"{path.name}: lesson {target.lesson} has no exercise {name}.")
        if not all(isinstance(g, dict) and g.get("reason") and g.get("changes") for g in groups):
            raise MutationError(
                f"{path.name}: each [[{name}]] table must have a non-empty `reason` and `changes`."
            )
    return {change for group in records.get(target.name, []) for change in group["changes"]}


def grade_mutants(target: Target, pending: dict[str, str], jobs: int) -> Iterator[tuple[str, int]]:
    """Yield `(change, exit_code)` for each mutant in `pending`.

    Each mutant is graded in a forked process, to reuse loaded modules.
    """
    if not pending:
        return
    started = time.process_time()
    failure = target.find_failure(target.source)
    if failure is not None:
        raise MutationError(f"The solution of {target.label} does not pass: {failure}")
    cpu_seconds = 2 * (time.process_time() - started) + 1
    # Otherwise each fork's garbage collector would trigger a copy of every memory page.
    gc.freeze()

    def grade_mutant(source: str) -> None:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        signal.alarm(600)  # A wall-clock limit, for a mutant that blocks without using CPU.
        logging.disable()  # A server logs each exception that a mutant raises.
        os._exit(SURVIVED if target.find_failure(source) is None else KILLED)

    fork = multiprocessing.get_context("fork")
    queue = list(pending)
    running = {}
    while queue or running:
        while queue and len(running) < jobs:
            change = queue.pop(0)
            process = fork.Process(target=grade_mutant, args=(pending[change],), daemon=True)
            process.start()
            running[process.sentinel] = change, process
        for sentinel in wait(list(running)):
            change, process = running.pop(sentinel)
            process.join()
            if process.exitcode not in (SURVIVED, KILLED, TIMED_OUT):
                raise MutationError(
                    f"The grading process exited with unexpected code {process.exitcode} "
                    f"for the mutant: {change}"
                )
            yield change, process.exitcode


def check_target(target: Target, root: Path, *, jobs: int, resume: bool) -> bool:
    """Print the mutation results of `target`.

    Return False if an unrecorded mutant survives or an equivalence record is stale.
    """
    recorded = load_equivalent_changes(target, root)
    pending = all_mutants = target.mutants
    cache_path = root / ".mutants" / f"{target.label}.json"
    cache_path.parent.mkdir(exist_ok=True)
    killed: dict[str, int] = {}
    if resume:
        cached = json.loads(cache_path.read_bytes()) if cache_path.exists() else {}
        killed = {
            c: exit_code
            for c, exit_code in cached.items()
            if c in all_mutants and c not in recorded
        }
        pending = {c: source for c, source in all_mutants.items() if c not in {*killed, *recorded}}
    try:
        for change, exit_code in grade_mutants(target, pending, jobs):
            if exit_code != SURVIVED:
                killed[change] = exit_code
    finally:
        cache_path.write_text(json.dumps(killed), encoding="utf-8")
    alive = [change for change in all_mutants if change not in killed]
    surviving = [change for change in alive if change not in recorded]
    stale = sorted(recorded.difference(alive))
    timeout_count = list(killed.values()).count(TIMED_OUT)
    print(
        f"{target.label}: {len(killed)} killed ({timeout_count} out of time), "
        f"{len(alive) - len(surviving)} equivalent, {len(surviving)} surviving"
    )
    for change in surviving:
        print(f"    {quote_toml(change)},")
    for change in stale:
        print(f"  stale record, {'killed' if change in killed else 'no such mutant'}: {change}")
    sys.stdout.flush()
    return not surviving and not stale


def quote_toml(change: str) -> str:
    """Return `change` as a TOML string literal, for pasting into the equivalents file."""
    return json.dumps(change, ensure_ascii=False) if "'" in change else f"'{change}'"


def select_targets(selectors: list[str], root: Path) -> list[Target]:
    """Return the targets that `selectors` name, or all targets if it is empty."""
    entries = [] if selectors else catalog()
    lessons = set()
    for selector in selectors:
        if selector[:1].isdigit():
            lesson_entries = select_entries(catalog(), [selector], [])
            lessons.update(entry.lesson for entry in lesson_entries)
            entries += lesson_entries
        elif selector != YOUR_TURN:
            entries += select_entries(catalog(), [], [selector])
    targets = [
        create_exercise_target(entry, root)
        for entry in dict.fromkeys(entries)
        if entry.load_exercise().signature
    ]
    targets += [
        create_your_turn_target(cell)
        for cell in read_your_turn_cells(root)
        if not selectors or YOUR_TURN in selectors or cell.lesson in lessons
    ]
    if not targets:
        raise MutationError(f"The selection {selectors} has no coding exercise.")
    return targets


def main(argv: list[str] | None = None, root: Path = ROOT) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="exercises or lessons: charge_once 07 01-03 your_turn"
    )
    parser.add_argument("-j", "--jobs", type=int, default=os.cpu_count())
    parser.add_argument(
        "--resume",
        action="store_true",
        help="skip mutants that are recorded as equivalent or were killed in the previous run",
    )
    parser.add_argument("--list", action="store_true", help="list the mutants without grading them")
    arguments = parser.parse_args(argv)
    if arguments.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {arguments.jobs}")
    try:
        targets = select_targets(arguments.only, root)
        if arguments.list:
            for target in targets:
                changes = (f"    {quote_toml(change)}," for change in target.mutants)
                print(f"{target.label}:", *changes, sep="\n")
            return 0
        results = [
            check_target(target, root, jobs=arguments.jobs, resume=arguments.resume)
            for target in targets
        ]
    except (CatalogError, MutationError) as error:
        print(error, file=sys.stderr)
        return 2
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
