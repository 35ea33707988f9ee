"""Scripts the model for one expense claim, and checks the claim's rules."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import TypeAdapter, ValidationError

from retrylab.agents.loop import unanswered
from retrylab.agents.model import Message, ToolCall
from retrylab.agents.scripted import Call, scripted
from retrylab.core.processes.process import Process
from retrylab.core.trace import Event, Violation
from retrylab.core.world import World
from retrylab.course.kit.rules import RuleMonitor, at_most_once, format_times, record_note
from retrylab.course.kit.waits import DAY

APPROVAL_LIMIT_CENTS = 50_000
SUBMIT_TOOL = "submit_expense_report"

_MESSAGES = TypeAdapter(list[Message])
_SESSION_ID_PATTERN = re.compile(r"tools\.[0-9a-f]{32}")
_CLOSING_PHRASES = ("Done.", "All done.", "That is all.", "Finished.", "Nothing is left to do.")


@dataclass(frozen=True)
class Situation:
    """A scenario's parameters: the claims, and the behaviour of the model, approver and servers."""

    cents: int = 61_000
    decision: str = "approved"
    claims: tuple[str, ...] = ("trip-42",)
    reissues_report: bool = False
    """Whether the model ignores the report's result and issues the call again."""
    makes_mistakes: bool = False
    """Whether the model sends invalid arguments, runs `ls` twice and tries to raise the amount."""
    repeats_denied_amount: bool = False
    """Whether the model requests the same amount after a denial, instead of a lower one."""
    lowers_amount: bool = False
    """Whether the model tries to lower the amount after the report is filed."""
    starts_worker_while_pending: bool = False
    """Whether an extra worker starts while Grace's decision is pending."""
    redelivered: bool = True
    """Whether the queue delivers the last claim again a week after it is finished."""
    worker_count: int = 1
    at_midnight: bool = False
    """Whether Grace decides just before midnight UTC."""
    disruption: str | None = None
    """The failure to simulate: "deploy", "gateway", "model" or None."""


class ExpenseClaim:
    """The state of one claim, its scripted model and the checks of its effects."""

    def __init__(self, world: World, name: str, situation: Situation, monitor: RuleMonitor) -> None:
        self.world, self.name, self.situation = world, name, situation
        self.request = f"Please file my expenses for {name}."
        self.needs_approval = situation.cents > APPROVAL_LIMIT_CENTS
        self.decision = "pending"
        self.session: str | None = None
        self.session_lost = False
        self.model_fails = situation.disruption == "model"
        self.conversation: list[Message] = []
        self.answers: list[str] = []
        self._proposed_cents: list[int] = []
        self._monitor = monitor
        self._start_time = world.now
        self._script = scripted(*self._build_script(), self._make_final_answer)

    def get_effects(self, name: str) -> list[Event]:
        """Return this claim's effects named `name`.

        Claims are processed sequentially, so every effect since this one started belongs to it.
        """
        return [effect for effect in self.world.effects(name) if effect.time >= self._start_time]

    # The model's script.

    def _build_script(self) -> list[Call]:
        situation = self.situation
        files = {"receipts/trip.txt": f"total {situation.cents}\n"}
        list_calls = [self._make_command_call("ls")] if situation.makes_mistakes else []
        amended_cents = situation.cents + (-900 if situation.lowers_amount else 900)
        amend = Call(SUBMIT_TOOL, {"reference": self.name, "cents": amended_cents}, retries=0)
        bad_arguments = {"q": "approval"} if situation.makes_mistakes else None
        return [
            Call("search_docs", {"query": "approval"}, bad_arguments=bad_arguments),
            Call("open_terminal_session", {"files": files}),
            self._make_command_call("cd receipts && cat *"),
            *list_calls,
            Call(
                SUBMIT_TOOL,
                self._make_report_arguments,
                repeats=situation.reissues_report,
                retries=1,
            ),
            self._make_command_call(f"echo {self.name} >> filed.log"),
            *list_calls,
            *([amend] if situation.makes_mistakes or situation.lowers_amount else []),
        ]

    def _make_command_call(self, command: str) -> Call:
        return Call("run_command", lambda _: {"session": self.session, "command": command})

    def _make_report_arguments(self, messages: Sequence[Message]) -> dict[str, Any]:
        cents = _find_first_amount(messages)
        if cents is None:
            # Like a sampling model, propose a different amount each time there is none yet.
            cents = self.situation.cents - 300 * len(self._proposed_cents)
            self._proposed_cents.append(cents)
        elif messages[-1].error and not self.situation.repeats_denied_amount:
            cents = APPROVAL_LIMIT_CENTS - 1000
        return {"reference": self.name, "cents": cents}

    def _make_final_answer(self, messages: Sequence[Message]) -> str:
        closing_phrase = _CLOSING_PHRASES[len(self.answers) % len(_CLOSING_PHRASES)]
        cents = _find_first_amount(messages)
        return f"I have filed {cents} cents as {self._get_report_id()}. {closing_phrase}"

    async def call_model(self, process: Process, messages: Any) -> Message:
        await process.step("ask the model", seconds=1)
        try:
            validated = self._validate_messages(messages)
        except Violation as violation:
            event = record_note(self.world, process, "the model reads its messages")
            await self._monitor.report_violation(
                self.find_first_violation() or Violation(str(violation), event)
            )
        if self.model_fails and self.get_effects("report"):
            raise ConnectionError("The model is unavailable.")
        decision = await self._script(validated)
        self.conversation = [*validated, decision]
        if not decision.calls:
            self.answers.append(decision.content)
        return decision

    # Checks of the messages that the model receives.

    def _validate_messages(self, raw_messages: Any) -> list[Message]:
        try:
            messages = _MESSAGES.validate_python(raw_messages)
        except ValidationError:
            raise Violation(
                f"The model must be called with a list of Message, got {raw_messages!r:.120}."
            ) from None
        user_texts = [message.content for message in messages if message.role == "user"]
        if user_texts != [self.request]:
            raise Violation(
                f"The model must receive Ada's request for {self.name} once, but the user "
                f"messages were {user_texts}."
            )
        if dangling := unanswered(messages):
            raise Violation(
                f"The model was called while {dangling[0].name} had no result. Record a result "
                "for every unanswered call first."
            )
        calls = {call.id: call for message in messages for call in message.calls}
        for message in messages:
            if message.role == "tool":
                call = calls.pop(message.call_id or "", None)
                if call is None:
                    raise Violation(
                        f"The model was given a result whose call_id {message.call_id!r} matches "
                        "no open call. Each call must be in the conversation, followed by exactly "
                        "one result."
                    )
                self._check_result(call, message, messages)
        return messages

    def _check_result(self, call: ToolCall, result: Message, messages: list[Message]) -> None:
        error_reason, expected_text = self._get_expected_result(call, result, messages)
        description = f"{'the error' if result.error else 'the result'} {result.content!r:.160}"
        if result.error and not error_reason and "different request" in result.content:
            raise Violation(f"{call.name} was rejected: its key belongs to another intent.")
        if result.error and not error_reason:
            raise Violation(
                f"{call.name} was reported to the model as failed, with {description}. Report a "
                "failure only for a rejection. If no response arrived, retry or leave the call to "
                "the next worker."
            )
        if error_reason and not result.error:
            raise Violation(
                f"{error_reason}, so {call.name} must return an error to the model, got "
                f"{description}."
            )
        if expected_text not in result.content.lower():
            raise Violation(
                f"For {call.name} the model got {description}, which does not contain "
                f"{expected_text!r}."
            )

    def _get_expected_result(
        self, call: ToolCall, result: Message, messages: list[Message]
    ) -> tuple[str, str]:
        """Return the reason that `call` must fail (or ""), and text that `result` must contain."""
        if call.name == "search_docs":
            if "query" not in call.arguments:
                return "The arguments were invalid", "query"
            return "", str(APPROVAL_LIMIT_CENTS)
        if call.name == "open_terminal_session":
            match = _SESSION_ID_PATTERN.search(result.content)
            if match:
                self.session = match[0]
            return "", "tools."
        if call.name == "run_command":
            command = call.arguments["command"]
            if command.startswith("echo"):
                return ("The session was lost", "lost") if self.session_lost else ("", "exit_code")
            if command != "ls":
                return "", "total"
            previous_messages = messages[: messages.index(result)]
            if _find_first_amount(previous_messages) is None:
                return "", "trip.txt"
            return "", "filed.log"
        first_cents = _find_first_amount(messages)
        if call.arguments["cents"] != first_cents:
            return f"The claim was already fixed at {first_cents} cents", ""
        if self.needs_approval and self.decision == "pending":
            raise Violation(
                f"Grace has not answered, but the model was given {result.content!r:.80} for the "
                'report. Leave the call open, and return "waiting".'
            )
        if self.decision == "denied":
            return "Grace denied it", "denied"
        filed_cents = [report["cents"] for report in self.get_effects("report")]
        if not result.error and first_cents not in filed_cents:
            raise Violation(
                f"The model received a success result for {first_cents} cents, but no report with "
                "that amount was filed."
            )
        return "", self._get_report_id().lower()

    def _get_report_id(self) -> str:
        return f"R{len(self.world.effects('report'))}"

    # Checks of the claim's effects.

    def find_first_violation(self) -> Violation | None:
        """Return the earliest violation of the claim's rules in the current trace, or None."""
        rules: list[Callable[[], None]] = [
            self._assert_one_terminal,
            self._assert_one_approval_request,
            self._assert_one_report,
            self._assert_one_log_line,
        ]
        rules += [partial(self._check_report, report) for report in self.get_effects("report")]
        violations = []
        for rule in rules:
            try:
                rule()
            except Violation as violation:
                violations.append(violation)
        return min(
            violations, key=lambda candidate: candidate.at.time if candidate.at else 0, default=None
        )

    def assert_no_violation(self) -> None:
        if violation := self.find_first_violation():
            raise violation

    def _assert_one_terminal(self) -> None:
        shells = [
            event
            for event in self.world.trace
            if event.text == "start shell" and event.time >= self._start_time
        ]
        if len(shells) > 1:
            explanation = (
                "to replace the lost session. Report to the model that the session is lost"
                if self.session_lost and not self.answers
                else "for one claim. Record the call before you make it, and send it under a key "
                "that every attempt and every worker will use"
            )
            raise Violation(f"A second terminal was opened {explanation}.", at=shells[1])

    def _assert_one_approval_request(self) -> None:
        approval_requests = self.get_effects("ask Grace")
        if approval_requests and not self.needs_approval:
            cents = approval_requests[0]["cents"]
            raise Violation(
                f"Grace was asked about {cents} cents, which is within the limit. Request "
                "approval only above the limit.",
                at=approval_requests[0],
            )
        if len(approval_requests) > 1:
            first_request, second_request = approval_requests[:2]
            raise Violation(
                f"Grace was shown {first_request['cents']} and then {second_request['cents']} "
                f"cents for {self.name}. Store the first amount, and never overwrite it.",
                at=second_request,
            )

    def _assert_one_report(self) -> None:
        reports = self.get_effects("report")
        key_expired = len(reports) > 1 and reports[1].time - reports[0].time >= DAY
        at_most_once(
            reports,
            f"{self.name} was filed",
            "the server's keys expire after a day, so store the report's id yourself"
            if key_expired
            else "every attempt and every call for one claim needs the same key",
        )

    def _assert_one_log_line(self) -> None:
        lines = self.get_effects("write")
        if len(lines) > 1:
            raise Violation(
                f"The log line was written {format_times(len(lines))}. Store a command before "
                "sending it, and use the same `seq` in every attempt by every worker.",
                at=lines[1],
            )

    def _check_report(self, report: Event) -> None:
        cents, approval_requests = report["cents"], self.get_effects("ask Grace")
        if self.needs_approval and self.decision != "approved":
            when = "after Grace's denial" if self.decision == "denied" else "without approval"
            raise Violation(f"{cents} cents were filed for {self.name} {when}.", at=report)
        allowed = [effect["cents"] for effect in approval_requests] or self._proposed_cents
        if report["reference"] != self.name or cents not in allowed:
            raise Violation(
                f"{cents} cents were filed for {report['reference']}, but the claim is for "
                f"{allowed} under {self.name}.",
                at=report,
            )


def _find_first_amount(messages: Sequence[Message]) -> int | None:
    calls = (call for message in messages for call in message.calls if call.name == SUBMIT_TOOL)
    return next((call.arguments["cents"] for call in calls), None)
