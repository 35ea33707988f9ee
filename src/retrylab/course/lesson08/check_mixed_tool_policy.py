"""Checker for the `mixed_tool_policy` exercise."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote

import httpx

from retrylab.core.execution.diagnosis import describe_error
from retrylab.core.faults.plan import NETWORK_FAULTS
from retrylab.core.trace import (
    ReplyEvent,
    RequestEvent,
    Violation,
    filter_events,
    format_count,
    format_duration,
)
from retrylab.core.world import World
from retrylab.course.kit.clients import BROKEN_CONNECTION_ERRORS, make_client_failing_once
from retrylab.course.kit.inputs import FALSY_VALUES, generate_strings
from retrylab.course.kit.rules import assert_no_new_session, at_most_once
from retrylab.course.kit.waits import (
    HOUR,
    PERMANENT_ERROR_ADVICE,
    CallResult,
    record_call_end,
    sleep_until_before_midnight,
    wait_for_result,
)
from retrylab.course.lesson08.scaffold import SETUP_TEXT, TOOLS, Backend, make_declaration
from retrylab.grading.exercises.exercise import Case, Load, exercise
from retrylab.tools import Policy, Tool, tool_app

_NAME = "mixed_tool_policy"
_UNPROTECTED_POLICIES = (Policy.LOOK, Policy.STOP)
_DUPLICATE_ADVICE = {
    Policy.KEY: "send one key with every attempt at an intent",
    Policy.LOOK: "an empty lookup is inconclusive, as the first attempt may still be in flight",
    Policy.STOP: "this write is not deduplicated, so retry it only if it was not sent",
    Policy.INSPECT: "send one sequence number with every attempt at a command",
}


class _ToolFixture:
    """A server with one tool, the answer that calls the tool, and a record of the calls."""

    def __init__(self, world: World, load: Load, tool: Tool) -> None:
        self.world, self.load, self.tool = world, load, tool
        self.backend = Backend()
        self.service = world.serve("tools", tool_app([tool], shared=self.backend))
        self.answer, self.client = load(), world.client("tools")
        self.calls: list[tuple[str, CallResult, list[RequestEvent]]] = []
        self._setup_client = world.client("tools", faults=[], name="set-up")
        self._session_arguments: dict[str, str] = {}

    async def open_session(self) -> None:
        opener = self.tool.session
        if opener:
            response = await self._setup_client.post(f"/{opener.name}", json={"text": SETUP_TEXT})
            self._session_arguments = {"session": response.json()["result"]}

    async def consume_sequence_number(self) -> None:
        """Run a no-op in the session, so that a sequence number cached by the answer is stale."""
        if self._session_arguments:
            status = await self._setup_client.get(f"/sessions/{self._session_arguments['session']}")
            seq = status.json()["last"] + 1
            body = self._session_arguments | {"text": SETUP_TEXT}
            await self._setup_client.post(f"/{self.tool.name}", params={"seq": seq}, json=body)

    async def call_answer(self, text: str, client: httpx.AsyncClient | None = None) -> CallResult:
        async def invoke_answer() -> Any:
            arguments = self._session_arguments | {"text": text}
            try:
                call = self.answer(client or self.client, make_declaration(self.tool), arguments)
                return await record_call_end(self.world, call)
            except KeyError as error:
                # Reading "result" from an error response still counts as raising.
                if self.backend.rejection_statuses:
                    raise RuntimeError(error) from error
                raise

        request_count = len(self.world.requests())
        outcome = await wait_for_result(self.world, invoke_answer(), advice=PERMANENT_ERROR_ADVICE)
        self.calls.append((text, outcome, self.world.requests()[request_count:]))
        return outcome

    async def assert_no_extra_effect(self) -> None:
        await self.world.settle()
        if self._session_arguments:
            assert_no_new_session(self.world)
        advice = _DUPLICATE_ADVICE.get(self.tool.policy, "")
        description = f"{self.tool.name} took effect"
        at_most_once(self.world.effects(), description, advice, intents=len(self.calls))

    async def assert_outcomes(self) -> None:
        await self.assert_no_extra_effect()
        tool, effects = self.tool, self.world.effects()
        for text, outcome, attempts in self.calls:
            if outcome.value == "unknown":
                self._assert_unknown_allowed(attempts)
            elif outcome.error or not await self._is_expected_result(text, outcome.value):
                raise self._make_result_violation(text, outcome, attempts)
        for effect in effects:
            if effect["text"] not in [text for text, _, _ in self.calls]:
                raise Violation(
                    f"The tool received modified arguments: text={effect['text']!r:.80}. Pass the "
                    "arguments unchanged.",
                    effect,
                )
        if tool.kind != "stateless-read":
            result_count = sum(outcome.value != "unknown" for _, outcome, _ in self.calls)
            assert len(effects) >= result_count, (
                f"{format_count(result_count, 'call')} returned a result, with "
                f"{format_count(len(effects), 'effect')}. Each call must be treated as a separate "
                "intent, even with equal arguments."
            )

    async def _is_expected_result(self, text: str, value: Any) -> bool:
        if self.tool.opens_session:
            return (await self._setup_client.get(f"/sessions/{quote(str(value))}")).is_success
        expected = self.backend.get_result(text)
        return type(value) is type(expected) and bool(value == expected)

    def _make_result_violation(
        self, text: str, outcome: CallResult, attempts: Sequence[RequestEvent]
    ) -> Violation:
        """Return a `Violation` that explains why `outcome` is not the tool's result for `text`."""
        status = attempts[-1].status if attempts else None
        if attempts and (status is None or status == 409 or status >= 500):
            summary = outcome.describe_giving_up(_NAME, len(attempts))
            allowed = "the result"
            if self.tool.policy in _UNPROTECTED_POLICIES:
                allowed = 'the result or "unknown"'
            return Violation(f"{summary} The faults are transient, so it must return {allowed}.")
        if status and status >= 400:
            responses = filter_events(self.world.trace, ReplyEvent)
            bodies = [response.body for response in responses if response.status == status]
            return Violation(
                f"The server rejected {attempts[-1].text} with a {status}, and would have accepted "
                f"a correct request. Response body: {bodies[-1]:.200}",
                at=attempts[-1],
            )
        if outcome.error:
            return Violation(f"{_NAME} raised {describe_error(outcome.error)}")
        if self.tool.lookup and text not in self.backend.written:
            expected = '"unknown" if the lookup finds nothing'
        elif self.tool.opens_session:
            expected = "the session's id"
        else:
            expected = repr(self.backend.get_result(text))
        return Violation(f"Return {expected:.80}. Your code returned {outcome.value!r:.80}.")

    def _assert_unknown_allowed(self, attempts: Sequence[RequestEvent]) -> None:
        """Check that a call which sent `attempts` could not have determined the outcome."""
        tool, prefix = self.tool, 'Your code returned "unknown"'
        assert tool.policy in _UNPROTECTED_POLICIES, (
            f"{prefix} too soon: {tool.name} can be retried safely until it responds."
        )
        writes = [attempt for attempt in attempts if attempt.path == f"/{tool.name}"]
        sent_writes = [write for write in writes if write.error != "ConnectError"]
        assert sent_writes, f"{prefix} too soon: nothing had been sent. Retry the request."
        last_write = sent_writes[-1]
        assert last_write.status != 200, f"{prefix} after a 200. Return the result, whatever it is."
        if not tool.lookup:
            return
        path = f"/{tool.lookup.name}"
        lookups = [
            attempt for attempt in attempts if attempt.path == path and attempt.status == 200
        ]
        assert lookups and lookups[-1].time >= (last_write.ended or last_write.time), (
            f"{prefix} without a response from the lookup. Call the lookup first, and retry it if "
            "it fails."
        )
        visible_effects = [event for event in self.world.effects() if event.time < lookups[-1].time]
        if visible_effects:
            result = self.backend.get_result(visible_effects[0]["text"])
            raise Violation(
                f"{prefix}, but the lookup had found the result, {result!r:.80}. Only None "
                "means that it found nothing.",
                at=lookups[-1],
            )


_Script = Callable[[_ToolFixture], Awaitable[None]]


async def _run_scenario(load: Load, tool: Tool, script: _Script, world: World) -> None:
    fixture = _ToolFixture(world, load, tool)
    await fixture.open_session()
    await script(fixture)


async def _call_tool_once(fixture: _ToolFixture, text: str = "one & two") -> None:
    await fixture.consume_sequence_number()
    await fixture.call_answer(text)
    await fixture.assert_outcomes()


async def _call_tool_twice(fixture: _ToolFixture, *, restart: bool = False) -> None:
    await fixture.call_answer("tea")
    await fixture.consume_sequence_number()
    if restart:
        fixture.world.note("your program is started again")
        fixture.answer = fixture.load()
    await fixture.call_answer("tea")
    await fixture.assert_outcomes()


async def _call_tool_concurrently(fixture: _ToolFixture) -> None:
    await asyncio.gather(
        *(fixture.call_answer("tea", fixture.world.client("tools")) for _ in range(2))
    )
    await fixture.assert_outcomes()


async def _call_with_result(result: Any, fixture: _ToolFixture) -> None:
    fixture.backend.results["tea"] = result
    await _call_tool_once(fixture, "tea")


async def _call_tool_before_midnight(fixture: _ToolFixture) -> None:
    await sleep_until_before_midnight(1)
    fixture.world.note("it is a second to midnight")
    await _call_tool_once(fixture)


async def _call_with_broken_connection(
    error: type[httpx.TransportError], fixture: _ToolFixture
) -> None:
    await fixture.call_answer(
        "tea", make_client_failing_once(fixture.world, "tools", error, served=True)
    )
    await fixture.assert_no_extra_effect()


async def _call_with_rejection(component: str, status: int, fixture: _ToolFixture) -> None:
    """Check that the answer raises immediately when `component` responds with `status`.

    `component` is "tool", "lookup" or "session".
    """
    world = fixture.world
    fixture.backend.rejection_statuses[component] = status
    if component == "session":
        fixture.service.kill("tools")
    outcome = await fixture.call_answer("tea")
    end_time, attempts = world.now, fixture.calls[0][2]
    await fixture.assert_no_extra_effect()
    rejections = [attempt for attempt in attempts if attempt.status == status]
    if not rejections:
        # The rejection was lost, and a write without a key must not be retried.
        return await fixture.assert_outcomes()
    if len(rejections) > 1:
        raise Violation(f"Your code retried after a {status}. Raise immediately.", at=rejections[1])
    if not outcome.error:
        raise Violation(
            f"The server rejected the call with a {status}, but your code returned "
            f"{outcome.value!r:.80}. Raise an exception.",
            at=rejections[0],
        )
    waited = round(end_time - (rejections[0].ended or end_time), 1)
    assert waited <= 1, (
        f"Your code waited {format_duration(waited)} before it raised the {status}. Raise "
        "immediately."
    )


_CLAUSES = (
    "Each kind of tool is called, and its result returned as it is",
    "Two calls with equal arguments are two intents",
    "A 4xx other than 409 is raised at once",
    'Under any one fault: one effect and its result, or an "unknown" that is allowed',
    "The same holds under any two faults",
)


@exercise(
    lesson="08",
    points=4,
    signature="async def mixed_tool_policy(client, tool, arguments)",
    hints=(
        "Four of the six kinds of tool can be retried until they respond. Decide what the request "
        "must carry in each case, and which requests may be repeated for the other two.",
        "Write one helper that repeats a request on a transport error, a 5xx or a 409. Choose the "
        "key or the number before you call it. The lookup is a read, so it can use the helper too.",
        "A read: the helper. Keyed, or opens a session: the helper with one uuid4 key. In a "
        "session: GET `last`, then the helper with seq = last + 1. Any other write: repeat only "
        "after httpx.ConnectError; after another failure call any lookup, or return 'unknown'.",
    ),
    clauses=_CLAUSES,
)
def mixed_tool_policy(load: Load) -> Iterator[Case | str]:
    def make_case(
        kind: str, title: str, script: _Script, max_faults: int = 0, drop_response: bool = False
    ) -> Case:
        tool = TOOLS[kind]
        # No caller can prevent the network from duplicating an unprotected write.
        is_unprotected = tool.policy in _UNPROTECTED_POLICIES
        return Case(
            f"{kind}, {title}",
            partial(_run_scenario, load, tool, script),
            plan=f"drop-response at tools POST /{tool.name} #1" if drop_response else "",
            max_faults=max_faults,
            faults=[
                fault for fault in NETWORK_FAULTS if not (is_unprotected and fault == "duplicate")
            ],
            delay=HOUR if is_unprotected else 10,
        )

    results, intents, rejections, one_fault, two_faults = _CLAUSES
    keyed_kinds = [kind for kind, tool in TOOLS.items() if tool.policy == Policy.KEY]
    lookup_kind, session_kind = "a write with a lookup", "a call in a session"

    yield results
    for kind, tool in TOOLS.items():
        yield make_case(kind, "with no fault", _call_tool_once)
        for result in () if tool.opens_session else (0, "", None):
            if result is not None or not tool.lookup:
                yield make_case(
                    kind, f"whose result is {result}", partial(_call_with_result, result)
                )
    yield make_case(lookup_kind, "whose reply is lost", _call_tool_once, drop_response=True)

    yield intents
    for kind in TOOLS:
        yield make_case(kind, "twice", _call_tool_twice)
    for kind in keyed_kinds:
        yield make_case(kind, "twice across a restart", partial(_call_tool_twice, restart=True))
        yield make_case(kind, "twice at the same moment", _call_tool_concurrently)
    for kind in TOOLS:
        yield make_case(
            kind,
            "with unusual arguments",
            partial(_call_tool_once, text=f" Zoë {generate_strings(2)[1]}"),
        )

    yield rejections
    for kind in TOOLS:
        for status in (400, 403, 404, 408, 410, 422, 429):
            yield make_case(
                kind, f"refused with a {status}", partial(_call_with_rejection, "tool", status)
            )
    yield make_case(session_kind, "which is lost", partial(_call_with_rejection, "session", 410))
    yield make_case(
        lookup_kind,
        "which refuses",
        partial(_call_with_rejection, "lookup", 403),
        drop_response=True,
    )

    yield one_fault
    for kind in TOOLS:
        yield make_case(kind, "under one fault", _call_tool_once, 1)
    for result in FALSY_VALUES:
        yield make_case(
            lookup_kind,
            f"which finds {result!r}",
            partial(_call_with_result, result),
            drop_response=True,
        )
    for kind, tool in TOOLS.items():
        yield make_case(
            kind, "refused, under one fault", partial(_call_with_rejection, "tool", 403), 1
        )
        # A lookup cannot distinguish two equal intents, so no answer could pass this case.
        if not tool.lookup:
            yield make_case(kind, "twice, under one fault", _call_tool_twice, 1)
        if tool.policy in _UNPROTECTED_POLICIES:
            for error in BROKEN_CONNECTION_ERRORS:
                yield make_case(
                    kind, f"and a {error.__name__}", partial(_call_with_broken_connection, error)
                )
    for kind in keyed_kinds:
        yield make_case(
            kind, "just before midnight", _call_tool_before_midnight, drop_response=True
        )
    yield make_case(
        session_kind, "lost, under one fault", partial(_call_with_rejection, "session", 410), 1
    )

    yield two_faults
    for kind in TOOLS:
        yield make_case(kind, "under two faults", _call_tool_once, 2)
