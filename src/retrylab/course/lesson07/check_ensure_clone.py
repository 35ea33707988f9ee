"""Checker for the `ensure_clone` exercise."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import inf
from typing import Any

import httpx

from retrylab.core.trace import Violation
from retrylab.core.world import World
from retrylab.course.kit.rules import assert_no_new_session
from retrylab.course.lesson07.calls import await_answer, check_session_loss, open_session
from retrylab.grading.exercises.exercise import Case, Load, exercise
from retrylab.tools import Context, lab, tool_app
from retrylab.tools.lab.repository import Directory

_CLONE_CLAUSE = "It ends with a complete clone, from an empty, a partial or a complete one"
_OTHER_REPOSITORY_CLAUSE = "It leaves another repository alone, and raises"
_LOST_SESSION_CLAUSE = "It raises at once when the session has gone"
_ONE_FAULT_CLAUSE = "From each of those states, it survives one fault"
_TWO_FAULTS_CLAUSE = "And any two lost replies or stalls"

_IMMEDIATE_FAULTS = ("refuse", "drop-request", "drop-response", "error-before", "error-after")

Workspace = dict[str, Directory]


async def _open_prepared_workspace(context: Context) -> Workspace:
    prepared: list[Workspace] = context.shared
    return prepared[-1]


# The lab's tools, bound to a workspace that the checker populates and reads without requests.
_OPENER = lab.open_workspace.model_copy(update={"handler": _open_prepared_workspace})
_TOOLS = [
    tool.model_copy(update={"session": _OPENER})
    for tool in (lab.clone, lab.inspect_clone, lab.remove_clone)
]


@dataclass(frozen=True)
class InitialState:
    """The arguments of one call, and the directory's contents before that call.

    `existing_url` is the repository already in the directory, or empty if the directory is missing.
    """

    url: str = "git/engine"
    directory: str = "src"
    existing_url: str = ""
    complete: bool = False

    @property
    def is_other_repository(self) -> bool:
        return self.existing_url not in ("", self.url)

    def make_workspace(self) -> Workspace:
        if not self.existing_url:
            return {}
        clone = Directory(state="partial", url=self.existing_url, files=["README.md"])
        if self.complete:
            clone.state, clone.commit = "complete", "0c4f1d2"
            clone.files += ["app.py", "tests.py"]
        return {self.directory: clone}

    def __str__(self) -> str:
        if not self.existing_url:
            return f"no directory {self.directory!r} yet"
        completeness = "complete" if self.complete else "partial"
        return f"a {completeness} clone of {self.existing_url} is there"


async def _run_scenario(
    load: Load, states: list[InitialState], world: World, request_limit: float = inf
) -> None:
    """Call the answer once per item of `states`, each time in a new session.

    Each session is closed after the answer has sent `request_limit` requests.
    """
    prepared: list[Workspace] = []
    world.serve("workspace", tool_app(_TOOLS, shared=prepared))
    answer = load()
    for state in states:
        prepared.append(state.make_workspace())
        await _check_call(world, answer, state, prepared[-1], request_limit)


async def _check_call(
    world: World, answer: Any, state: InitialState, workspace: Workspace, request_limit: float
) -> None:
    session = await open_session(world, "workspace", "open_workspace")
    opened_at, request_indexes = world.now, count()

    async def end_session_at_limit(request: httpx.Request) -> None:
        if next(request_indexes) == request_limit:
            world.note("the session ends")
            await world.client("workspace", name="set-up").delete(f"/sessions/{session}")

    world.note(f"expected: {state.url}; {state}")
    client = world.client("workspace", event_hooks={"request": [end_session_at_limit]})
    call = await await_answer(world, answer(client, session, state.url, state.directory))
    clone_at_return = workspace.get(state.directory, Directory(state="missing")).model_copy()
    await world.settle()
    assert_no_new_session(world)
    for removal in world.effects("remove"):
        if removal.time >= opened_at and state.is_other_repository:
            raise Violation(
                f"Your code removed a clone of another repository, {state.existing_url!r}. Raise "
                "an exception instead.",
                at=removal,
            )
        if removal["state"] == "complete":
            message = "Your code removed a complete clone, including any work in it."
            raise Violation(message, at=removal)
    if check_session_loss(world, call, opened_at) or (state.is_other_repository and call.error):
        return
    if state.is_other_repository:
        raise Violation(
            f"The directory holds another repository, {state.existing_url!r}, but your code "
            "returned. Raise an exception."
        )
    if call.error or call.value is None:
        call.raise_if_failed("ensure_clone")
    for clone in (clone_at_return, workspace.get(state.directory, Directory(state="missing"))):
        if clone.state != "complete":
            raise Violation(
                f"Your code returned {call.value!r:.60}, but the clone is {clone.state}. Neither "
                "an existing directory nor a 200 with exit code 124 means that it is complete."
            )
        if clone.url != state.url:
            raise Violation(f"The clone's URL must be {state.url!r}, got {clone.url!r}.")
        if call.value != clone.commit:
            raise Violation(
                f"Return the commit, {clone.commit!r}. Your code returned {call.value!r:.80}."
            )


@exercise(
    lesson="07",
    points=2,
    signature="async def ensure_clone(client, session, url, directory)",
    hints=(
        "The directory's state is unknown after a failure, and also before the first attempt. "
        "Find the tool that reports the state.",
        "Write one loop that inspects, takes one step towards the goal, and inspects again. Then "
        "a failed request needs no special handling, only a wait.",
        "In the loop: missing, clone; another url, raise; complete, return the commit; partial, "
        "remove_clone. On a transport error or a 5xx, sleep and repeat. Raise on a 410.",
    ),
    clauses=(
        _CLONE_CLAUSE,
        _OTHER_REPOSITORY_CLAUSE,
        _LOST_SESSION_CLAUSE,
        _ONE_FAULT_CLAUSE,
        _TWO_FAULTS_CLAUSE,
    ),
)
def ensure_clone(load: Load) -> Iterator[Case | str]:
    def make_case(title: str, state: InitialState, **options: Any) -> Case:
        return Case(f"{state}{title}", partial(_run_scenario, load, [state]), **options)

    empty = InitialState("git/notes", "my notes")
    same_repository = [
        InitialState(existing_url="git/engine", complete=complete) for complete in (True, False)
    ]
    other_repository = [
        InitialState(existing_url="git/thesis", complete=complete) for complete in (True, False)
    ]

    yield _CLONE_CLAUSE
    for state in (empty, *same_repository):
        yield make_case("", state)
    states = [
        InitialState(),
        InitialState(),
        InitialState("git/Zoë's notes.git"),
        InitialState(directory="a/b é"),
        same_repository[0],
    ]
    yield Case("one call after another, in new sessions", partial(_run_scenario, load, states))

    yield _OTHER_REPOSITORY_CLAUSE
    for state in other_repository:
        yield make_case("", state)
    for variant in ("git/engine-docs", "git/eng", "fork/engine"):
        yield make_case("", InitialState(existing_url=variant, complete=True))

    yield _LOST_SESSION_CLAUSE
    for request_limit in range(4):
        title = f"a session that ends before request {request_limit + 1}"
        yield Case(
            title, partial(_run_scenario, load, [same_repository[1]], request_limit=request_limit)
        )
    for state in (empty, same_repository[1]):
        yield make_case(", and a crash", state, max_faults=1, faults=["crash"])

    yield _ONE_FAULT_CLAUSE
    for state in (empty, *same_repository, *other_repository):
        yield make_case(
            ", and one fault", state, max_faults=1, faults=[*_IMMEDIATE_FAULTS, "stall"]
        )
    # Long enough for the caller to time out, and too short for the clone to be killed.
    yield make_case(", and a stall of 3 s", empty, max_faults=1, faults=["stall"], stall=3)

    yield _TWO_FAULTS_CLAUSE
    for state in (same_repository[0], *other_repository, empty):
        yield make_case(", and two faults", state, max_faults=2, faults=["drop-response", "stall"])
    # Searching stalls too from this state would take as long as all other cases together.
    yield make_case(
        ", and two lost replies", same_repository[1], max_faults=2, faults=["drop-response"]
    )
    kill_plan = "stall at workspace step fetch README.md"
    for variant in (
        f"{kill_plan} #2",
        "stall at workspace effect remove",
        "drop-response at workspace POST /remove_clone #2",
    ):
        yield make_case(
            f", a clone that is killed, and {variant}",
            same_repository[1],
            plan=f"{kill_plan}; {variant}",
        )
