"""Checker for the `pick_instance` exercise.

Many correct answers rebuild a hash ring on every call, so the check limits the number of calls and
the number of instances per fleet.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from retrylab.core.processes.process import Process
from retrylab.core.trace import Violation
from retrylab.core.world import World
from retrylab.course.kit.hashing import salt_hash
from retrylab.course.kit.inputs import generate_strings
from retrylab.grading.exercises.exercise import Case, Load, exercise

InstancePicker = Callable[[str, Sequence[str]], str]

_VALID_NAME_CLAUSE = "Any session gets one of the instances"
_STABLE_CLAUSE = "A session's instance is the same on every call, balancer and order of the names"
_REMOVAL_CLAUSE = "When an instance leaves, only its own sessions move"
_ADDITION_CLAUSE = "When an instance joins, sessions move only to the new instance"
_BALANCE_CLAUSE = "Each instance gets between half and twice its fair share"

_CART_INSTANCES = ("cart-1", "cart-2", "cart-3", "cart-4")
_SESSIONS_BY_FLEET = {
    _CART_INSTANCES: [
        "",
        "zoë/東京",
        *(f"{name}-{n}" for n in range(150) for name in ("ada", "grace")),
    ],
    ("10.0.0.7:80", "10.0.3.21:80", "eu-west.internal"): [
        *generate_strings(100),
        *map(str, range(250)),
    ],
    # Instance names with a common prefix, and session IDs that differ only in the middle.
    ("cart-1", "cart-11", "cart-12"): [f"{'tenant/' * 40}{n:04}{'/web' * 70}" for n in range(350)],
}
# Only about one session in 1,000 hits a ring's wraparound or a tie between short scores, so these
# fleets add many more sessions.
_SESSIONS_BY_SMALL_FLEET = {
    (f"node-{n}", f"spare-{n}")[: 1 + n % 2]: [f"visit-{n}-{m}" for m in range(60)]
    for n in range(60)
}


def _load_balancer_picker(load: Load, salt: int = 0) -> InstancePicker:
    """Load the answer as a separate balancer process would, with `hash` salted by `salt`."""
    answer = load()
    salt_hash(answer, salt)

    def pick_validated_instance(session: str, instances: Sequence[str]) -> str:
        selected = answer(session, list(instances))
        assert isinstance(selected, str) and selected in instances, (
            f"pick_instance must return one of the names in {list(instances)}, not "
            f"{selected!r:.60}."
        )
        return selected

    return pick_validated_instance


def _make_cart_app(process: Process) -> Starlette:
    open_sessions = set()

    async def open_cart(request: Request) -> JSONResponse:
        open_sessions.add(request.query_params["session"])
        return JSONResponse({}, 201)

    async def add_item(request: Request) -> JSONResponse:
        return JSONResponse({}, 200 if request.query_params["session"] in open_sessions else 404)

    post = partial(Route, methods=["POST"])
    return Starlette(routes=[post("/cart", open_cart), post("/cart/items", add_item)])


async def _demonstrate_lost_cart(
    session: str, selected_instances: Sequence[str], change: str, message: str, world: World
) -> None:
    """Route two requests of `session` to `selected_instances`, so that the trace shows the 404."""
    route = iter(selected_instances)
    world.serve(
        "cart", _make_cart_app, instances=len(_CART_INSTANCES), route=lambda *_: next(route)
    )
    client = world.client("cart", params={"session": session})
    await client.post("/cart")
    world.note(change)
    response = await client.post("/cart/items")
    if response.status_code == 404:
        raise Violation(message, at=world.requests()[-1])


async def _raise_error(error: Exception, world: World) -> None:
    raise error


def _find_moved_sessions(
    assignments: Mapping[str, str],
    fleet: Sequence[str],
    change: str,
    advice: str,
    pick: InstancePicker,
    current_fleet: Sequence[str],
    max_sessions: int | None = 40,
) -> Iterator[Case]:
    """Yield a failing case if a session moves between two instances that are in both fleets.

    `assignments` maps each session to its instance in `fleet`, and `change` describes how
    `current_fleet` or `pick` differs. Only the first `max_sessions` sessions are tested.
    """
    for session, before in list(assignments.items())[:max_sessions]:
        after = pick(session, current_fleet)
        if before != after and before in current_fleet and after in fleet:
            message = (
                f"Session {session!r:.60} loses its cart when {change}: it moves from {before} to "
                f"{after}. {advice}"
            )
            assert fleet == _CART_INSTANCES, message
            yield Case(
                change, partial(_demonstrate_lost_cart, session, (before, after), change, message)
            )


def _assert_sessions_balanced(assignments: list[str], fleet: Sequence[str]) -> None:
    session_counts, fair_share = Counter(assignments), len(assignments) / len(fleet)
    for name in fleet:
        assert fair_share / 2 <= session_counts[name] <= 2 * fair_share, (
            f"Among {list(fleet)}, {name} got {session_counts[name]} of {len(assignments)} "
            f"sessions; an even share is {fair_share:.0f}. Each instance must get between half "
            "and twice that number."
        )


@exercise(
    lesson="02",
    signature="def pick_instance(session, instances)",
    hints=[
        "`% len(instances)` changes for almost every session when the length does. Find a rule in "
        "which an instance's rank for a session does not depend on the other instances.",
        "Give every (session, instance) pair a score that looks random but is always the same. "
        "`hashlib.sha256(text.encode()).digest()` is such a score, and `hash()` is not.",
        "Return the instance with the highest score: `max(instances, key=...)`.",
    ],
    clauses=(
        _VALID_NAME_CLAUSE,
        _STABLE_CLAUSE,
        _REMOVAL_CLAUSE,
        _ADDITION_CLAUSE,
        _BALANCE_CLAUSE,
    ),
)
def pick_instance(load: Load) -> Iterator[Case | str]:
    yield _VALID_NAME_CLAUSE
    pick = _load_balancer_picker(load)
    assignments: dict[tuple[str, ...], dict[str, str]] = {}
    for fleet, sessions in (_SESSIONS_BY_FLEET | _SESSIONS_BY_SMALL_FLEET).items():
        for session in sessions:
            try:
                assignments.setdefault(fleet, {})[session] = pick(session, fleet)
            except Exception as error:
                yield Case(
                    f"session {session!r:.60} among {list(fleet)}", partial(_raise_error, error)
                )
    find_moved = {
        fleet: partial(_find_moved_sessions, assignments[fleet], fleet) for fleet in assignments
    }

    yield _STABLE_CLAUSE
    for fleet in _SESSIONS_BY_FLEET:
        advice = "All calls of a session must go to one instance."
        yield from find_moved[fleet]("the session calls again", advice, pick, fleet)
        advice = "Balancers share no memory, and Python's hash() differs between processes."
        # Reversed, because a second balancer may see the sessions in a different order.
        reversed_assignments = dict(reversed(assignments[fleet].items()))
        change = "a second balancer takes the next call"
        yield from _find_moved_sessions(
            reversed_assignments, fleet, change, advice, _load_balancer_picker(load, 1), fleet
        )
    for fleet in assignments:
        change = "the same instances are listed in another order"
        advice = "Use their names, not their indexes, even to break a tie."
        if len(fleet) > 1:
            # Use a new balancer, which cannot have cached the earlier choices.
            yield from find_moved[fleet](
                change, advice, _load_balancer_picker(load), fleet[::-1], None
            )

    yield _REMOVAL_CLAUSE
    for fleet in _SESSIONS_BY_FLEET:
        for removed in fleet:
            remaining = [name for name in fleet if name != removed]
            yield from find_moved[fleet](
                f"{removed} leaves", "Only its sessions may move.", pick, remaining
            )

    yield _ADDITION_CLAUSE
    for fleet in _SESSIONS_BY_FLEET:
        for added in ("cart-5", "cart-0"):
            advice = "A session may move only to the new instance."
            yield from find_moved[fleet](f"{added} joins", advice, pick, sorted([*fleet, added]))

    yield _BALANCE_CLAUSE
    for fleet in _SESSIONS_BY_FLEET:
        _assert_sessions_balanced(list(assignments[fleet].values()), fleet)
    enlarged_fleet = [*_CART_INSTANCES, "cart-5"]
    _assert_sessions_balanced(
        [pick(session, enlarged_fleet) for session in _SESSIONS_BY_FLEET[_CART_INSTANCES]],
        enlarged_fleet,
    )
    # A rule that is unbalanced by chance, such as a ring with few points, can pass on a few fleets,
    # so test several more.
    for zone in "abcd":
        fleet = tuple(f"web-{zone}{n}" for n in range(3))
        _assert_sessions_balanced([pick(f"{zone}{n}", fleet) for n in range(500)], fleet)
