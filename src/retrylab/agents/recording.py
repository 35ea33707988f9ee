"""Read and write a recording: a JSON Lines file with one line per call to a model endpoint."""

import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import httpx
from filelock import FileLock
from pydantic import BaseModel, ConfigDict, ValidationError

from retrylab.agents.echoes import EchoFilter, get_choices

__all__: list[str] = []

_MIN_SECRET_LENGTH = 8  # Shorter keys, such as a local server's "none", are not redacted.


class ResponseUnavailable(Exception):
    """Raised when neither the recording nor the upstream endpoint provides a response.

    This exception does not indicate a defect in the agent.
    """


class RecordedCall(BaseModel):
    """One line of a recording.

    A failed call has neither `reply` nor `events`, and only counts toward `max_calls`.
    """

    model_config = ConfigDict(extra="forbid")

    v: Literal[1]
    request: str
    """The request's SHA-256 digest. The prompt is not stored, because it may be confidential."""
    reply: dict[str, Any] | None = None
    events: list[tuple[str, dict[str, Any] | Literal["[DONE]"]]] | None = None
    """For a streamed response, each event's name, which may be empty, and its data."""

    def get_payloads(self) -> list[dict[str, Any]]:
        """Return the JSON body, or the JSON data of each event."""
        if self.reply:
            return [self.reply]
        return [data for _, data in self.events or () if isinstance(data, dict)]


class Recording:
    """A recording file, and the upstream endpoint that supplies its missing responses."""

    def __init__(
        self, path: Path, upstream: str | None, api_key: str, max_calls: int, timeout: float
    ) -> None:
        self.path, self._upstream, self._api_key = path, upstream, api_key
        self._max_calls, self._timeout = max_calls, timeout
        self._calls_by_digest: dict[str, RecordedCall] = {}
        self._loaded_file_version: tuple[int, int] | None = None

    def read_calls(self) -> list[RecordedCall]:
        """Return all calls in the file, including failed calls, or [] if the file is missing."""
        calls = []
        content = self.path.read_bytes() if self.path.exists() else b""
        for line_number, line in enumerate(content.splitlines(), 1):
            if not line.strip():
                continue
            try:
                calls.append(RecordedCall.model_validate_json(line))
            except ValidationError:
                message = f"Line {line_number} of {self.path} is not a recorded call."
                raise ResponseUnavailable(message) from None
        return calls

    def get_or_record_call(
        self, method: str, operation: str, body: str, secrets: Iterable[str]
    ) -> RecordedCall:
        """Return the recorded call for `method`, `operation` and `body`, recording it if absent.

        This method blocks the event loop, so virtual time does not advance during a real call.
        """
        secrets = [key for key in (self._api_key, *secrets) if len(key) >= _MIN_SECRET_LENGTH]
        body = _redact_secrets(body, secrets)
        request = json.loads(body or "null")
        digest = _hash_request(method, operation, request)
        recorded_call = self._find_or_record_call(digest, method, operation, body, secrets)
        if recorded_call.request != digest:  # Placeholders refer to the request as it was recorded.
            request = _drop_provider_fields(request)
        return _restore_echoes(recorded_call, EchoFilter(request, recorded_call.request))

    def _find_or_record_call(
        self, digest: str, method: str, operation: str, body: str, secrets: list[str]
    ) -> RecordedCall:
        def find_call() -> RecordedCall | None:
            if digest in self._calls_by_digest:
                return self._calls_by_digest[digest]
            # A file may come from a client that did not send provider fields back.
            standard_request = _drop_provider_fields(json.loads(body or "null"))
            return self._calls_by_digest.get(_hash_request(method, operation, standard_request))

        def reload_or_record_call() -> RecordedCall:
            if self._upstream:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            # The workers of a parallel search share the file, and therefore `max_calls`.
            with FileLock(f"{self.path}.lock") if self._upstream else nullcontext():
                self._loaded_file_version, calls = self._get_file_version(), self.read_calls()
                self._calls_by_digest = {
                    call.request: call for call in calls if call.reply or call.events
                }
                recorded_call = find_call()
                if recorded_call:
                    return recorded_call
                if not self._upstream:
                    reason = "has no response to this request" if calls else "is missing or empty"
                    raise ResponseUnavailable(
                        f"The recording {self.path} {reason}. Pass `upstream` to record it."
                    )
                if len(calls) >= self._max_calls:
                    raise ResponseUnavailable(
                        f"{self.path} has reached max_calls={self._max_calls}, and has no "
                        "response to this request. Increase max_calls to continue recording."
                    )
                return self._record_call(digest, method, operation, body, secrets)

        try:
            recorded_call = find_call()
            if recorded_call and self._loaded_file_version == self._get_file_version():
                return recorded_call
            return _run_outside_simulation(reload_or_record_call)
        except OSError as error:
            raise ResponseUnavailable(
                f"Cannot read or write the recording {self.path}: {error}."
            ) from None

    def _get_file_version(self) -> tuple[int, int] | None:
        """Return the file's modification time and size, or None if it does not exist."""
        if not self.path.exists():
            return None
        stat = self.path.stat()
        return stat.st_mtime_ns, stat.st_size

    def _record_call(
        self, digest: str, method: str, operation: str, body: str, secrets: list[str]
    ) -> RecordedCall:
        """Send `body` to the upstream `operation`, and record the call under `digest`.

        A request that was never sent is not appended to the file.
        """
        echo_filter = EchoFilter(json.loads(body or "null"), digest)
        if not echo_filter.can_remove_echoes():
            raise ResponseUnavailable(
                "echo cannot be recorded with logprobs or a prompt of token ids, because the "
                "recording would contain the prompt."
            )
        url = f"{self._upstream}/{operation}"
        headers = {"Content-Type": "application/json"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        recorded_call = RecordedCall(v=1, request=digest)
        was_sent = True
        # Open the file first, to avoid paying for a response that cannot be stored.
        with self.path.open("ab") as file:
            try:
                response = httpx.request(
                    method, url, content=body, headers=headers, timeout=self._timeout
                )
                text = _redact_secrets(response.text, secrets)
                parsed_call = _parse_response(digest, text) if response.is_success else None
                if parsed_call is None:
                    raise ResponseUnavailable(
                        f"The request to {url} failed with status {response.status_code}: "
                        f"{text[:300]!r}."
                    )
                echo_filter.remove_echoes(parsed_call.get_payloads())
                recorded_call = parsed_call
                return recorded_call
            except httpx.HTTPError as error:
                was_sent = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                error_text = _redact_secrets(repr(error), secrets)
                raise ResponseUnavailable(f"The request to {url} failed: {error_text}.") from None
            finally:
                if was_sent:
                    line = recorded_call.model_dump_json(exclude_defaults=True).encode() + b"\n"
                    content = self.path.read_bytes()
                    if content and not content.endswith(b"\n"):
                        line = b"\n" + line
                    file.write(line)


def _hash_request(method: str, operation: str, request: Any) -> str:
    canonical_json = json.dumps([method, operation, request], sort_keys=True)
    return hashlib.sha256(canonical_json.encode()).hexdigest()


def _drop_provider_fields(request: Any) -> Any:
    """Return the chat `request` with only the standard fields in its tool-calling messages."""

    def select_fields(fields: dict[str, Any], *names: str) -> dict[str, Any]:
        return {name: fields[name] for name in names}

    def convert_call(call: dict[str, Any]) -> dict[str, Any]:
        function = select_fields(call["function"], "name", "arguments")
        return select_fields(call, "id", "type") | {"function": function}

    def convert_message(message: dict[str, Any]) -> dict[str, Any]:
        if "tool_calls" not in message:
            return message
        calls = [convert_call(call) for call in message["tool_calls"]]
        return select_fields(message, "role", "content") | {"tool_calls": calls}

    try:
        return request | {"messages": [convert_message(message) for message in request["messages"]]}
    except (KeyError, TypeError):  # It is not a chat request with function calls.
        return request


def _restore_echoes(recorded_call: RecordedCall, echo_filter: EchoFilter) -> RecordedCall:
    if recorded_call.reply:
        return recorded_call.model_copy(
            update={"reply": echo_filter.restore_echoes(recorded_call.reply)}
        )
    events = [
        (name, echo_filter.restore_echoes(data) if isinstance(data, dict) else data)
        for name, data in recorded_call.events or ()
    ]
    return recorded_call.model_copy(update={"events": events})


def _parse_response(digest: str, text: str) -> RecordedCall | None:
    """Parse `text` as a JSON body or an event stream. Return None if `text` is incomplete or an
    error.

    Some endpoints report an error with status 200.
    """
    try:
        if text.lstrip().startswith("{"):
            recorded_call = RecordedCall(v=1, request=digest, reply=json.loads(text))
            return (
                recorded_call
                if recorded_call.reply and not _is_error_payload(recorded_call.reply)
                else None
            )
        events: list[tuple[str, Any]] = []
        for block in re.split(r"\r?\n\r?\n", text):
            data = "\n".join(re.findall(r"(?m)^data: ?([^\r\n]*)", block))
            if data:
                name = "".join(re.findall(r"(?m)^event: ?([^\r\n]*)", block))
                events.append((name, data if data == "[DONE]" else json.loads(data)))
        recorded_call = RecordedCall(v=1, request=digest, events=events)
    except ValueError:
        return None
    payloads = recorded_call.get_payloads()
    has_done_marker = len(payloads) < len(events)
    is_complete = has_done_marker or any(map(_is_final_event, payloads))
    return recorded_call if is_complete and not any(map(_is_error_payload, payloads)) else None


def _is_error_payload(payload: dict[str, Any]) -> bool:
    """Return whether `payload` is an error body or event, whose text may quote the request."""
    if payload.get("type") in ("error", "response.failed") or payload.get("object") == "error":
        return True
    if payload.get("error") or payload.get("status") == "failed":
        return True
    choices = get_choices(payload)
    return any(choice.get("error") or choice.get("finish_reason") == "error" for choice in choices)


def _is_final_event(event: dict[str, Any]) -> bool:
    reasons = [choice.get("finish_reason") for choice in get_choices(event)]
    return any(reasons) or event.get("type") in ("response.completed", "response.incomplete")


def _redact_secrets(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "[redacted]")
    return text


def _run_outside_simulation(function: Callable[[], RecordedCall]) -> RecordedCall:
    """Call `function` in a thread that has the real clock and network, and return its result.

    The simulator does not patch threads whose name starts with "retrylab ".
    """
    future: Future[RecordedCall] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run_function, name="retrylab recording", daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.1)  # On Windows, Ctrl+C does not interrupt a join without a timeout.
    return future.result()
