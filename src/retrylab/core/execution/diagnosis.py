"""Builds beginner-friendly messages that explain why a run terminated."""

from __future__ import annotations

import re
import sys
import traceback
from collections import Counter
from contextlib import suppress
from typing import Any

from retrylab.core.execution.frames import (
    PACKAGE_DIRECTORY,
    Frames,
    format_user_location,
    get_display_filename,
    is_user_file,
)
from retrylab.core.execution.termination import Cause
from retrylab.core.faults.injector import mask_random_tokens
from retrylab.core.trace import (
    ArrivalEvent,
    EffectEvent,
    Event,
    ExceptionEvent,
    NoteEvent,
    ReplyEvent,
    RequestEvent,
    SqlEvent,
    StepEvent,
    StoreEvent,
    filter_effects,
    filter_events,
    format_count,
    format_duration,
)

_EMPTY_REPLY = re.compile(r"nil|0|\[\]|(no|0) rows")
_MAX_REPLY_SECONDS = 0.1
"""The maximum virtual time between a handler's exception and the event of its 500 response."""


def unwrap_exception_group(error: BaseException) -> BaseException:
    """Return the first leaf exception of `error`, which may be a nested exception group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _summarize_error(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0][:300]
    httpx = sys.modules.get("httpx")
    if httpx and isinstance(error, httpx.HTTPStatusError) and error.response.is_client_error:
        # The body of a 4xx response usually explains the rejection.
        with suppress(httpx.ResponseNotRead):
            body = " ".join(error.response.text[:200].split())
            if body:
                text += f". Response body: {body}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def describe_error(error: BaseException) -> str:
    """Return a one-line summary of `error`, followed by its location in user code."""
    error = unwrap_exception_group(error)
    return _summarize_error(error) + format_user_location(traceback.walk_tb(error.__traceback__))


def make_exception_data(error: BaseException) -> dict[str, Any]:
    """Return the `data` of an `ExceptionEvent` for `error`.

    The traceback contains the user's frames, and the innermost frame if it is in a library.
    """
    error = unwrap_exception_group(error)
    frames = traceback.extract_tb(error.__traceback__)
    innermost = [frame for frame in frames[-1:] if not frame.filename.startswith(PACKAGE_DIRECTORY)]
    included = [frame for frame in frames if is_user_file(frame.filename) or frame in innermost]
    lines = ["Traceback (most recent call last):"]
    for frame in included[-20:]:
        filename = get_display_filename(frame.filename)
        lines.append(f"  {filename}, line {frame.lineno}, in {frame.name}")
        if frame.line:
            lines.append(f"    {frame.line}")
    lines.append(f"{type(error).__name__}: {str(error)[:2000]}".removesuffix(": "))
    return {"message": describe_error(error), "traceback": "\n".join(lines)}


def describe_violation(error: AssertionError, trace: list[Event]) -> str:
    """Return the message of `error`, or else its source line and the effect counts in `trace`."""
    # pytest appends its introspection output to the message, starting at "assert".
    message = re.split(r"(?:^|\n)assert ", str(error))[0].strip()
    if message:
        return message
    effect_counts = Counter(effect.text for effect in filter_effects(trace, None))
    for event in filter_events(trace, SqlEvent):
        if event.committed:
            effect_counts["committed SQL write"] += 1
    effects = ", ".join(f"{name} × {count}" for name, count in effect_counts.items())
    source = traceback.extract_tb(error.__traceback__)[-1].line
    assertion = f"`{source}`" if source else "An assertion"
    return f"{assertion} failed. Effects: {effects or 'none'}."


def find_first_duplicate_effect(trace: list[Event]) -> Event | None:
    """Return the first effect in `trace` with an earlier effect's name and data, or None.

    This is the estimated location of a violation when the scenario does not specify one.
    """
    seen = set()
    for effect in filter_effects(trace, None):
        key = (effect.text, repr(effect.data))
        if key in seen:
            return effect
        seen.add(key)
    return None


def find_last_call_end(trace: list[Event]) -> Event | None:
    """Return the last note in `trace` that ends a call, unless a request follows it."""
    for event in reversed(trace):
        if isinstance(event, RequestEvent):
            break
        if isinstance(event, NoteEvent) and event.ends_call:
            return event
    return None


def find_handler_exception(trace: list[Event]) -> ExceptionEvent | None:
    """Return the handler's exception that caused the last response in `trace`, or None."""
    for event in reversed(trace):
        if isinstance(event, RequestEvent):
            break
        if isinstance(event, ReplyEvent) and event.heard:
            if event.status != 500 or event.gateway:
                break
            # Starlette sends the 500 before it re-raises, and uvicorn sends it afterwards.
            for error in reversed(filter_events(trace, ExceptionEvent)):
                if error.lane == event.lane and abs(error.time - event.time) < _MAX_REPLY_SECONDS:
                    return error
            break
    return None


def describe_endless_run(trace: list[Event], step_count: int, now: float, stack: Frames) -> str:
    """Return the message for an endless run, naming the most frequent operation in `trace`."""
    operation_counts = Counter(
        mask_random_tokens(event.text)
        for event in trace
        if isinstance(event, RequestEvent | StoreEvent)
    )
    most_frequent = ""
    if operation_counts:
        text, count = operation_counts.most_common(1)[0]
        most_frequent = f" It sent {text} {format_count(count, 'time')}."
    return (
        f"This code never finishes: it was still running after {format_count(step_count, 'step')} "
        f"and {format_duration(now)}{format_user_location(stack)}.{most_frequent} Give the loop "
        "a limit or a deadline, and check that no bare `except:` catches the exception that "
        "should end it."
    )


def diagnose_step_limit(
    trace: list[Event], untraced_commands: list[object], step_count: int, now: float, stack: Frames
) -> tuple[Cause, str]:
    """Return the cause and the message for a run that reached `max_steps`.

    The cause is "endless" if the last quarter of the run only repeated earlier work, which is
    a bug in the code. It is "budget" if the code was still making progress.
    """
    # A service only reacts to requests, so only the callers' events count as progress.
    service_lanes = {event.to for event in trace if isinstance(event, RequestEvent | ArrivalEvent)}
    traced_keys = [_get_progress_key(event) for event in trace if event.lane not in service_lanes]
    progress_keys = max(traced_keys, untraced_commands, key=len)
    recent_start = len(progress_keys) * 3 // 4
    if set(progress_keys[recent_start:]) <= {None, *progress_keys[:recent_start]}:
        return "endless", describe_endless_run(trace, step_count, now, [])
    return "budget", (
        f"Stopped at the budget of {format_count(step_count, 'step')}, while the code was still "
        f"making progress{format_user_location(stack)}. Raise max_steps, or check that its loop "
        "has an exit condition."
    )


def _get_progress_key(event: Event) -> object:
    """Return a key for the work that `event` completed, or None if it completed no work."""
    match event:
        case RequestEvent(status=int(status)) if status < 400:
            return event.text, event.body
        case StoreEvent(answer=str(answer)) if not _EMPTY_REPLY.fullmatch(answer):
            return event.text
        case EffectEvent() | StepEvent():
            return event.text, repr(event.data)
    return None
