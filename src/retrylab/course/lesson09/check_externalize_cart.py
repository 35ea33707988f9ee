"""Checker for the `externalize_cart` exercise. Each call runs in a separate process."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from retrylab.core.faults.plan import PROCESS_FAULTS
from retrylab.core.processes.process import Process
from retrylab.core.trace import Violation
from retrylab.core.world import World
from retrylab.course.kit.inputs import generate_strings
from retrylab.course.kit.redis_expiry import assert_redis_empty_after
from retrylab.course.kit.rules import get_last_event
from retrylab.course.kit.waits import HOUR, MINUTE, record_call_end
from retrylab.grading.exercises.exercise import Case, Load, exercise

_ITEMS_CLAUSE = "It returns the items in line order, and a repeat changes nothing"
_OPEN_CLAUSE = "Only open makes a cart, and a closed one keeps no item"
_EXPIRY_CLAUSE = "A cart expires 30 minutes after its last call, and leaves nothing in Redis"
_CONCURRENCY_CLAUSE = "Two calls at once keep all that, through a stall or a crash"
_UNREPEATED_CALL_CLAUSE = "So does a call that crashes and is not repeated"
_TWO_FAULTS_CLAUSE = "A lone caller survives two faults"

_CART_TTL = 30 * MINUTE
_EXPIRY_MARGIN = 2
"""Tolerance in seconds on either side of an expiry, for clocks with one-second resolution."""
_NEVER_RETURNED = object()

Items = list[str] | None


class CartRequest(NamedTuple):
    action: str
    cart: str = "c1"
    line: int | None = None
    item: str | None = None

    def __str__(self) -> str:
        adds = f" line {self.line} {self.item!r:.40} to" if self.action == "add" else ""
        return f"{self.action}{adds} {self.cart}"


_OPEN, _VIEW, _CLOSE = CartRequest("open"), CartRequest("view"), CartRequest("close")
_TEA, _JAM = CartRequest("add", "c1", 1, "tea"), CartRequest("add", "c1", 2, "jam")


class Carts:
    """Calls the answer in new processes, and checks the items that it returns."""

    def __init__(self, world: World, load: Load) -> None:
        self.world, self._load = world, load
        self._lanes = itertools.cycle(["shop-1", "shop-2"])

    async def assert_call_returns(
        self,
        request: CartRequest,
        rule: str,
        *expected: Items,
        delay: float = 0,
        inject_faults: bool = False,
        retry_after_crash: bool = True,
    ) -> Any:
        """Call the answer after `delay` seconds, and check that it returns one of `expected`.

        `rule` begins the failure message. Process faults apply only if `inject_faults` is true.
        Return the answer's result, or `_NEVER_RETURNED` if the call crashed and `retry_after_crash`
        is false.
        """
        await asyncio.sleep(delay)
        restart_counts = itertools.count()

        async def main(process: Process) -> Any:
            if next(restart_counts) and not retry_after_crash:
                return process, _NEVER_RETURNED
            process.note(str(request))
            call = self._load()(process.redis, *request)
            return process, await record_call_end(self.world, call, process.name)

        faults = PROCESS_FAULTS if inject_faults else ()
        process, actual = await self.world.spawn(next(self._lanes), main, faults=faults)
        if actual is not _NEVER_RETURNED and actual not in expected:
            expected_text = " or ".join(f"{items!r:.200}" for items in expected)
            raise Violation(
                f"{rule} For `{request}` return {expected_text}. "
                f"Your code returned {actual!r:.200}.",
                at=get_last_event(self.world, process),
            )
        return actual

    async def open_cart_with_items(self, *adds: CartRequest) -> list[str]:
        """Open the cart, send each of `adds`, and return the cart's items."""
        items: list[str] = []
        await self.assert_call_returns(_OPEN, "A new cart must be empty.", [])
        for add in adds:
            items.append(str(add.item))
            await self.assert_call_returns(add, "Any instance must find the cart.", items)
        return items

    async def assert_cart_absent(self, rule: str, delay: float = 0) -> None:
        await self.assert_call_returns(_VIEW, rule, None, delay=delay)
        await self.assert_call_returns(
            _OPEN, "A reopened cart must have none of its earlier items.", []
        )


Script = Callable[[Carts], Awaitable[None]]


async def _run_scenario(load: Load, script: Script, world: World) -> None:
    await script(Carts(world, load))


async def _use_several_carts(carts: Carts) -> None:
    await carts.open_cart_with_items()
    await carts.assert_call_returns(_VIEW, "An open cart must exist even while it is empty.", [])
    await carts.assert_call_returns(_TEA, "Any instance must find the cart.", ["tea"])
    await carts.assert_call_returns(_TEA, "A repeat of a line must add nothing.", ["tea"])
    both_items = ["tea", "tea"]
    await carts.assert_call_returns(
        _TEA._replace(line=2),
        "An equal item on a new line must be added as a separate item.",
        both_items,
    )
    await carts.assert_call_returns(_OPEN, "A repeated open must not empty the cart.", both_items)
    await carts.assert_call_returns(_TEA, "A late repeat must not change the cart.", both_items)
    for other_cart in ("c10", "c", "C1"):
        await carts.assert_call_returns(CartRequest("open", other_cart), "Carts are separate.", [])
        await carts.assert_call_returns(
            _JAM._replace(cart=other_cart), "Carts are separate.", ["jam"]
        )
        await carts.assert_call_returns(
            CartRequest("close", other_cart), "A closed cart must no longer exist.", None
        )
        await carts.assert_call_returns(_VIEW, "Carts are separate.", both_items)


async def _add_items_out_of_order(carts: Carts) -> None:
    await carts.open_cart_with_items()
    lines: list[int] = []
    for line in (10, 2, 1000, 1, 999):
        lines.append(line)
        expected = [f"item {-line_number % 7}" for line_number in sorted(lines)]
        await carts.assert_call_returns(
            CartRequest("add", "c1", line, f"item {-line % 7}"),
            "Sort the items in line order.",
            expected,
        )
    await carts.assert_call_returns(_VIEW, "Sort the items in line order.", expected)


async def _add_unusual_items(carts: Carts) -> None:
    items = await carts.open_cart_with_items()
    unusual_items = (
        "",
        "0",
        "1",
        "open",
        "null",
        "007",
        " a\nb\t",
        'a, "b": é',
        "1:2|3",
        "[]",
        *generate_strings(4),
    )
    for line, item in enumerate(unusual_items, 1):
        items.append(item)
        await carts.assert_call_returns(
            CartRequest("add", "c1", line, item), "Any string must be accepted as an item.", items
        )
    await carts.assert_call_returns(_VIEW, "Any string must be accepted as an item.", items)


async def _use_absent_carts(carts: Carts) -> None:
    rule = "Only `open` may create a cart."
    for request in (_TEA, _VIEW, _CLOSE, _VIEW, _TEA):
        await carts.assert_call_returns(request, rule, None)
    await carts.assert_call_returns(_OPEN, "A rejected add must leave no item.", [])
    await carts.assert_call_returns(_JAM, "A rejected add must leave no item.", ["jam"])
    for request in (_CLOSE, _CLOSE, _VIEW):
        await carts.assert_call_returns(request, "A closed cart must no longer exist.", None)
    await carts.assert_call_returns(_TEA, rule, None)
    await carts.assert_cart_absent(rule)
    await carts.assert_call_returns(_JAM, "A reopened cart must accept any line.", ["jam"])


async def _refresh_cart_expiry(
    initial_adds: list[CartRequest], request: CartRequest, carts: Carts
) -> None:
    items = await carts.open_cart_with_items(*initial_adds)
    if request.action == "add" and request not in initial_adds:
        items.append(str(request.item))
    rule = f"Each call, such as the last `{request}`, must reset the cart's expiry to 30 minutes."
    await carts.assert_call_returns(
        request,
        "A cart must not expire before 30 idle minutes.",
        items,
        delay=_CART_TTL - _EXPIRY_MARGIN,
    )
    await carts.assert_call_returns(request, rule, items, delay=_CART_TTL - _EXPIRY_MARGIN)
    await carts.assert_call_returns(_VIEW, rule, items, delay=_CART_TTL - _EXPIRY_MARGIN)
    await carts.assert_call_returns(
        request, "A cart must not expire before 30 idle minutes.", items
    )
    await carts.assert_cart_absent(
        "A cart must expire after 30 idle minutes.", delay=_CART_TTL + _EXPIRY_MARGIN
    )


async def _check_cart_expiry(initial_adds: list[CartRequest], carts: Carts) -> None:
    await carts.open_cart_with_items(*initial_adds)
    rule = "A cart must expire after 30 idle minutes."
    await carts.assert_call_returns(_JAM, rule, None, delay=_CART_TTL + _EXPIRY_MARGIN)
    await carts.assert_cart_absent(rule)


async def _leave_cart_idle(
    initial_adds: list[CartRequest] | None, request: CartRequest, carts: Carts
) -> None:
    """Send `request` without a retry after a crash, and expect Redis to be empty an hour later."""
    _, items_after = await _prepare_cart(initial_adds, request, carts)
    await carts.assert_call_returns(
        request, "", items_after, inject_faults=True, retry_after_crash=False
    )
    await assert_redis_empty_after(carts.world, HOUR, "An hour")


async def _prepare_cart(
    initial_adds: list[CartRequest] | None, request: CartRequest, carts: Carts
) -> tuple[Items, Items]:
    """Open the cart and send `initial_adds`, unless `initial_adds` is None.

    Return the current items, and the items expected after `request`.
    """
    items = None if initial_adds is None else await carts.open_cart_with_items(*initial_adds)
    if request == _OPEN:
        return items, items or []
    if items is None or request == _CLOSE:
        return items, None
    if request.item:
        return items, [*items, request.item]
    return items, items


async def _call_with_faults(
    initial_adds: list[CartRequest] | None,
    request: CartRequest,
    retry_after_crash: bool,
    idle_seconds: float,
    carts: Carts,
) -> None:
    """Send `request` under process faults, then view the cart, each after `idle_seconds`."""
    items_before, items_after = await _prepare_cart(initial_adds, request, carts)
    rule = "A call must be safe to repeat after a crash." if retry_after_crash else ""
    actual = await carts.assert_call_returns(
        request,
        rule,
        items_after,
        delay=idle_seconds,
        inject_faults=True,
        retry_after_crash=retry_after_crash,
    )
    await carts.world.settle()
    if actual is _NEVER_RETURNED:
        rule = "A call that crashed must take effect completely or not at all."
        allowed_states = [items_after]
        if items_before != items_after:
            allowed_states.append(items_before)
        if 2 * idle_seconds > _CART_TTL and None not in allowed_states:
            # The call may have crashed before it refreshed the cart's TTL.
            allowed_states.append(None)
        items_after = await carts.assert_call_returns(
            _VIEW, rule, *allowed_states, delay=idle_seconds
        )
    else:
        await carts.assert_call_returns(
            _VIEW, "A call that returned must have taken effect.", items_after, delay=idle_seconds
        )
    if items_after is None:
        await carts.assert_call_returns(
            _OPEN, "A cart that is not open must leave no item behind.", []
        )


async def _add_items_concurrently(
    second: CartRequest, lag: float, retry_after_crash: bool, carts: Carts
) -> None:
    await carts.open_cart_with_items()
    both_items = ["tea"] if second == _TEA else ["tea", "jam"]
    assert_add_returns = partial(
        carts.assert_call_returns, inject_faults=True, retry_after_crash=retry_after_crash
    )
    rule = "Two concurrent adds must each take effect once."
    results = await asyncio.gather(
        assert_add_returns(_TEA, rule, ["tea"], both_items),
        assert_add_returns(second, rule, both_items[-1:], both_items, delay=lag),
    )
    await carts.world.settle()
    acknowledged_items = [
        str(request.item)
        for request, actual in zip((_TEA, second), results, strict=True)
        if actual is not _NEVER_RETURNED
    ]
    allowed_states = [both_items]
    if len(acknowledged_items) == 1:
        allowed_states.append(acknowledged_items)
    await carts.assert_call_returns(_VIEW, rule, *allowed_states)


async def _run_concurrent_add_and_close(lag: float, retry_after_crash: bool, carts: Carts) -> None:
    """Start a close `lag` seconds after an add, or before the add if `lag` is negative."""
    await carts.open_cart_with_items(_TEA)
    rule = "An add must happen entirely before a close, or entirely after it."
    await asyncio.gather(
        carts.assert_call_returns(
            _JAM,
            rule,
            ["tea", "jam"],
            None,
            delay=max(0, -lag),
            inject_faults=True,
            retry_after_crash=retry_after_crash,
        ),
        carts.assert_call_returns(
            _CLOSE,
            "A closed cart must no longer exist.",
            None,
            delay=max(0, lag),
            inject_faults=True,
        ),
    )
    await carts.world.settle()
    await carts.assert_cart_absent("A slow add must not recreate a closed cart.")


@exercise(
    lesson="09",
    points=3,
    signature="async def externalize_cart(redis, action, cart, line, item)",
    hints=(
        "Redis has no empty hashes or lists, so an open, empty cart needs a marker. And a crash, "
        "a stall or another call can occur between any two of your round trips.",
        "Keep one hash per cart: a field 'open', and a field per line. Writing a line twice is "
        "then idempotent. The check that the cart is open, the write and the EXPIRE belong in one "
        "step.",
        "One Lua script: on 'close', DEL; on 'open', HSET the marker; if EXISTS gives 0, return "
        "false; on 'add', HSET the line; then EXPIRE and return HGETALL. In Python, send '' in "
        "place of None. The script's false arrives as None. Drop the marker, and sort the lines "
        "as numbers.",
    ),
    clauses=(
        _ITEMS_CLAUSE,
        _OPEN_CLAUSE,
        _EXPIRY_CLAUSE,
        _CONCURRENCY_CLAUSE,
        _UNREPEATED_CALL_CLAUSE,
        _TWO_FAULTS_CLAUSE,
    ),
)
def externalize_cart(load: Load) -> Iterator[Case | str]:
    def make_case(title: str, script: Script, max_faults: int = 0, *faults: str) -> Case:
        scenario = partial(_run_scenario, load, script)
        return Case(title, scenario, max_faults=max_faults, faults=faults or PROCESS_FAULTS)

    calls: dict[str, tuple[list[CartRequest] | None, CartRequest]] = {
        "a first open": (None, _OPEN),
        "a first add": ([], _TEA),
        "a second add": ([_TEA], _JAM),
        "a view": ([_TEA], _VIEW),
        "a repeated open": ([_TEA], _OPEN),
        "a close": ([_TEA], _CLOSE),
        "an add to no cart": (None, _TEA),
    }

    yield _ITEMS_CLAUSE
    yield make_case("several carts, with repeats and late calls", _use_several_carts)
    yield make_case("a long cart, filled out of order", _add_items_out_of_order)
    yield make_case("unusual items", _add_unusual_items)

    yield _OPEN_CLAUSE
    yield make_case("carts that are closed or were never opened", _use_absent_carts)

    yield _EXPIRY_CLAUSE
    for name, call in calls.items():
        yield make_case(f"an hour after {name}", partial(_leave_cart_idle, *call))
    for initial_adds in ([], [_TEA]):
        description = "a cart" if initial_adds else "an empty cart"
        yield make_case(
            f"{description} that is left alone", partial(_check_cart_expiry, initial_adds)
        )
        for request in (_JAM, _VIEW, _OPEN, *initial_adds):
            yield make_case(
                f"{description} kept alive by `{request}`",
                partial(_refresh_cart_expiry, initial_adds, request),
            )

    yield _CONCURRENCY_CLAUSE
    yield make_case("two adds at once", partial(_add_items_concurrently, _JAM, 0, True), 1)
    yield make_case(
        "an add that overtakes another", partial(_add_items_concurrently, _JAM, 5, True), 1, "stall"
    )
    yield make_case(
        "an add that races its own repeat",
        partial(_add_items_concurrently, _TEA, 0, True),
        1,
        "stall",
    )
    yield make_case(
        "an add and a close at once", partial(_run_concurrent_add_and_close, 0, True), 1
    )
    yield make_case(
        "a close that overtakes an add", partial(_run_concurrent_add_and_close, 5, True), 1
    )
    yield make_case(
        "an add that overtakes a close",
        partial(_run_concurrent_add_and_close, -5, True),
        1,
        "stall",
    )

    yield _UNREPEATED_CALL_CLAUSE
    for name, call in calls.items():
        title = f"{name} that crashes, and is not repeated"
        if call[1] in (_TEA, _CLOSE) or call[0] is None:  # These calls may create or orphan a key.
            yield make_case(f"an hour after {title}", partial(_leave_cart_idle, *call), 1, "crash")
        yield make_case(title, partial(_call_with_faults, *call, False, 0), 1, "crash")
    for name in ("a second add", "a view"):
        title = f"{name} that crashes after 20 idle minutes, and is not repeated"
        yield make_case(
            title, partial(_call_with_faults, *calls[name], False, 20 * MINUTE), 1, "crash"
        )
    title_suffix = "at once, where an add that crashes is not repeated"
    yield make_case(
        f"two adds {title_suffix}", partial(_add_items_concurrently, _JAM, 0, False), 1, "crash"
    )
    yield make_case(
        f"an add and a close {title_suffix}",
        partial(_run_concurrent_add_and_close, 0, False),
        1,
        "crash",
    )

    yield _TWO_FAULTS_CLAUSE
    for name in ("a first open", "a second add", "a view", "a close"):
        yield make_case(
            f"two faults in {name}", partial(_call_with_faults, *calls[name], True, 0), 2
        )
