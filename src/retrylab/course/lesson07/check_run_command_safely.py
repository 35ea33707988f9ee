"""Checker for the `run_command_safely` exercise."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx

from retrylab.core.trace import Event, Violation
from retrylab.core.world import World
from retrylab.course.kit.rules import assert_no_new_session, format_times
from retrylab.course.kit.waits import HOUR
from retrylab.course.lesson07.calls import (
    AnswerCall,
    await_answer,
    check_session_loss,
    open_session,
)
from retrylab.grading.exercises.exercise import Case, Load, exercise
from retrylab.tools import lab, tool_app

_ONCE_CLAUSE = "Each command takes effect once and in order, even in a session that is under way"
_RESULT_CLAUSE = "It returns the result of a command that fails, too"
_LOST_SESSION_CLAUSE = "It raises at once when the session has gone"
_ONE_FAULT_CLAUSE = "It survives any one fault"
_TWO_FAULTS_CLAUSE = "And any two lost replies, delays or duplicates"


@dataclass(frozen=True)
class Command:
    """A shell command and its expected effect and result."""

    text: str
    appended_word: str = ""
    """The word that the command appends to the log file, if any."""
    output: str = ""
    exit_code: int = 0
    session: int = 0
    idle_seconds: float = 0
    """How long the session is idle before the command."""


def _make_echo_command(word: str, **options: Any) -> Command:
    return Command(f"echo {word} >> log", word, **options)


async def _run_scenario(
    load: Load, commands: Sequence[Command], previous_commands: Sequence[str], world: World
) -> None:
    world.serve("terminal", tool_app([lab.run_command]))
    sessions = {
        number: await open_session(world, "terminal", "open_terminal_session")
        for number in dict.fromkeys(command.session for command in commands)
    }
    opened_at = world.now
    setup_client = world.client("terminal", faults=[], name="set-up", timeout=None)
    for seq, text in enumerate(previous_commands, 1):
        with suppress(httpx.TransportError):
            body = {"session": sessions[0], "command": text}
            await setup_client.post("/run_command", json=body, params={"seq": seq})
    setup_write_count = len(world.effects("write"))

    client, answer = world.client("terminal"), load()
    calls: list[AnswerCall] = []
    for command in commands:
        await asyncio.sleep(command.idle_seconds)
        call = await await_answer(world, answer(client, sessions[command.session], command.text))
        calls.append(call)
        if call.error:
            break
    await world.settle()
    assert_no_new_session(world)

    writes = world.effects("write")[setup_write_count:]
    sent_commands = commands[: len(calls)]
    expected_words = [command.appended_word for command in sent_commands if command.appended_word]
    _assert_write_order(writes, expected_words)
    expected_write_count = 0
    for command, call in zip(commands, calls, strict=False):
        if check_session_loss(world, call, opened_at):
            return
        expected_result = {"exit_code": command.exit_code, "output": command.output}
        if call.value != expected_result:
            call.raise_if_failed("run_command_safely")
        if command.appended_word:
            expected_write_count += 1
        if sum(write.time <= call.end_time for write in writes) < expected_write_count:
            raise Violation(
                f"Your code returned, but `{command.text}` had not taken effect. Each new "
                "command needs a new sequence number."
            )
        if call.value != expected_result:
            raise Violation(
                f"For `{command.text}` return {expected_result}. "
                f"Your code returned {call.value!r:.120}."
            )


def _assert_write_order(writes: list[Event], expected_words: list[str]) -> None:
    words = [write["text"].strip() for write in writes]
    for index, word in enumerate(words):
        if words[: index + 1].count(word) > expected_words.count(word):
            raise Violation(
                f"`echo {word}` took effect {format_times(words.count(word))}, not "
                f"{format_times(expected_words.count(word))}. Every attempt "
                "at one command must carry the same sequence number.",
                at=writes[index],
            )
        if expected_words[index] != word:
            raise Violation(
                f"`echo {word}` took effect out of order, before `echo {expected_words[index]}`. "
                "Give each command a new sequence number, and return only after it has run.",
                at=writes[index],
            )


@exercise(
    lesson="07",
    points=2,
    signature="async def run_command_safely(client, session, command)",
    hints=(
        "A sequence number is the idempotency key of a command. Choose it once per command, not "
        "once per attempt.",
        "Ask the session for `last` once, before the first attempt, and send `last + 1` with every "
        "attempt. Both requests need retrying. A 409 means that your own command is still running.",
        "Write a helper that repeats one request on a transport error, a 5xx or a 409, and raises "
        "any other 4xx. Use it for the GET, then for the POST with params={'seq': n}.",
    ),
    clauses=(
        _ONCE_CLAUSE,
        _RESULT_CLAUSE,
        _LOST_SESSION_CLAUSE,
        _ONE_FAULT_CLAUSE,
        _TWO_FAULTS_CLAUSE,
    ),
)
def run_command_safely(load: Load) -> Iterator[Case | str]:
    def make_case(
        title: str, *commands: Command, previous_commands: Sequence[str] = (), **options: Any
    ) -> Case:
        return Case(title, partial(_run_scenario, load, commands, previous_commands), **options)

    hi = _make_echo_command("hi")
    two_commands = (
        _make_echo_command("one"),
        Command("echo two >> log && cat log", "two", "one\ntwo\n"),
    )
    missing_file_output = "nothing: No such file or directory\n"
    failing = Command("echo hi >> log && cat nothing", "hi", missing_file_output, exit_code=1)

    yield _ONCE_CLAUSE
    yield make_case("two commands", *two_commands)
    yield make_case("the same command twice", hi, hi, Command("cat log", output="hi\nhi\n"))
    yield make_case("others have run this very command", hi, previous_commands=[hi.text])
    yield make_case(
        "others have run twelve commands", *two_commands, previous_commands=["cd ."] * 12
    )
    yield make_case(
        "two sessions, in turn",
        hi,
        _make_echo_command("ho", session=1),
        hi,
        _make_echo_command("ho", session=1),
    )

    yield _RESULT_CLAUSE
    yield make_case("a command that fails", failing, Command("cat log", output="hi\n"))
    yield make_case("a command that prints", Command("echo '  é \"?&=  '", output='  é "?&=  \n'))

    yield _LOST_SESSION_CLAUSE
    yield make_case("a session that has expired", _make_echo_command("hi", idle_seconds=HOUR))
    yield make_case(
        "a session that expires between commands", hi, _make_echo_command("ho", idle_seconds=HOUR)
    )
    yield make_case("a crash", *two_commands, max_faults=1, faults=["crash"])

    yield _ONE_FAULT_CLAUSE
    yield make_case("any one fault", *two_commands, max_faults=1)
    title = "one fault, in a session that is under way, with the same failing command twice"
    yield make_case(title, failing, failing, previous_commands=["cd ."], max_faults=1)
    short_faults: dict[str, Any] = {"faults": ["delay", "stall"], "delay": 2.5, "stall": 2.5}
    yield make_case("a delay or a stall of 2.5 s", *two_commands, max_faults=1, **short_faults)
    killed = Command("echo a >> log && echo b >> log", "a", "killed after 5 s\n", exit_code=124)
    yield make_case(
        "a command that is killed halfway", killed, plan="stall at terminal effect write"
    )

    yield _TWO_FAULTS_CLAUSE
    yield make_case(
        "two faults", *two_commands, max_faults=2, faults=["drop-response", "delay", "duplicate"]
    )
