"""Remove request content from a response before recording, and restore it on replay.

A recorded response is replayed only for an equal request, so a placeholder that refers to the
request is enough to rebuild the response. Placeholders contain a prefix of the request's digest,
which keeps them distinct from any text that the model generates.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

__all__: list[str] = []

# Response fields that hold request content. Each is replaced entirely, because the server
# normalizes it, or fills it from a stored prompt template whose text is not in the request.
_ECHO_FIELDS = {
    # Responses API. A chat completion has `metadata` too.
    "instructions",
    "metadata",
    "prompt",
    "prompt_cache_key",
    "safety_identifier",
    "text",
    "tool_choice",
    "tools",
    "user",
    # Extensions of compatible servers.
    "input",
    "messages",
    "prompt_text",
}
# The prompt as tokens, in a response or in one of its choices.
_TOKEN_FIELDS = {"prompt_logprobs", "prompt_token_ids"}
# Values for fields that the Responses API requires and the request omits.
_REQUIRED_DEFAULTS: dict[str, Any] = {"tools": [], "tool_choice": "auto"}
# In other fields, request strings of at least this length are replaced wherever they occur.
_MIN_STRING_LENGTH = 16


class EchoFilter:
    """A filter for one response's payloads: its JSON body, or the data of each streamed event."""

    def __init__(self, request: Any, digest: str) -> None:
        self._request: dict[str, Any] = request if isinstance(request, dict) else {}
        self._placeholder_prefix = f"[request {digest[:8]}"
        self._field_placeholder = f"{self._placeholder_prefix}]"
        # Recordings store indexes into this list, so its order is part of the file format.
        self._strings = sorted(set(_iter_strings(self._request)))

    def can_remove_echoes(self) -> bool:
        """Return False if the response would echo the prompt in a form that the request lacks."""
        if not self._request.get("echo"):
            return True
        has_token_ids = not all(isinstance(prompt, str) for prompt in self._get_echoed_prompts())
        has_logprobs = self._request.get("logprobs") is not None
        return not (has_token_ids or has_logprobs)

    def remove_echoes(self, payloads: list[dict[str, Any]]) -> None:
        """Replace request content in `payloads` with placeholders, in place."""
        prompts = self._get_echoed_prompts()
        _merge_prompt_chunks(payloads, prompts)
        placeholders = {
            string: f"{self._placeholder_prefix} #{index}]"
            for index, string in enumerate(self._strings)
            if string and (len(string) >= _MIN_STRING_LENGTH or string in prompts)
        }
        placeholders.pop(str(self._request.get("model")), None)

        def replace_request_strings(text: str) -> str:
            matches = [string for string in placeholders if string in text]
            if not matches:
                return text
            pattern = "|".join(map(re.escape, sorted(matches, key=len, reverse=True)))
            return re.sub(pattern, lambda match: placeholders[match[0]], text)

        for payload in payloads:
            payload.update(_map_strings(payload, replace_request_strings))
            for container, name in _find_echo_fields(payload):
                if _has_request_content(name, container[name]):
                    container[name] = self._field_placeholder

    def restore_echoes(self, payload: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of `payload` with each placeholder replaced by the request's value."""
        pattern = re.compile(re.escape(self._placeholder_prefix) + r" #(\d+)\]")

        def replace_placeholders(text: str) -> str:
            return pattern.sub(lambda match: self._strings[int(match[1])], text)

        restored: dict[str, Any] = _map_strings(payload, replace_placeholders)
        for container, name in _find_echo_fields(restored):
            if container[name] == self._field_placeholder:
                value = None if name in _TOKEN_FIELDS else self._request.get(name)
                container[name] = _REQUIRED_DEFAULTS.get(name) if value is None else value
        return restored

    def _get_echoed_prompts(self) -> list[Any]:
        """Return the prompts of a legacy completions request that sets `echo`."""
        prompt = self._request.get("prompt")
        if not self._request.get("echo") or prompt is None:
            return []
        return prompt if isinstance(prompt, list) else [prompt]


def get_choices(payload: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the choices of `payload` if it is a completion or a chunk, else an empty list."""
    return [choice for choice in payload.get("choices") or () if isinstance(choice, dict)]


def _find_echo_fields(payload: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Return the object and the name of each field of `payload` that can echo the request."""
    # A Responses event nests the response. The event's own `text` and `input` are model output.
    is_event = str(payload.get("type")).startswith("response.")
    response = payload.get("response", {} if is_event else payload)
    if not isinstance(response, dict):
        response = payload
    fields = [(response, name) for name in response.keys() & (_ECHO_FIELDS | _TOKEN_FIELDS)]
    for choice in get_choices(response):
        fields += [(choice, name) for name in choice.keys() & _TOKEN_FIELDS]
    return fields


def _has_request_content(name: str, value: Any) -> bool:
    if name == "tool_choice":
        return isinstance(value, dict)  # A string is a mode, such as "auto".
    if name == "text":
        return isinstance(value, dict) and "schema" in (value.get("format") or {})
    return bool(value)


def _merge_prompt_chunks(payloads: list[dict[str, Any]], prompts: list[str]) -> None:
    """Move each of `prompts` that spans several `payloads` into the first chunk of its choice."""
    chunks_by_index = defaultdict(list)
    for payload in payloads:
        for choice in get_choices(payload):
            if isinstance(choice.get("text"), str):
                chunks_by_index[choice.get("index")].append(choice)
    for chunks in chunks_by_index.values():
        text = "".join(chunk["text"] for chunk in chunks)
        prompt_ends = [text.index(prompt) + len(prompt) for prompt in prompts if prompt in text]
        prompt_end = max(prompt_ends, default=0)
        remaining_length = prompt_end
        for chunk in chunks:
            chunk_text = chunk["text"]
            chunk["text"] = chunk_text[remaining_length:]
            remaining_length = max(0, remaining_length - len(chunk_text))
        chunks[0]["text"] = text[:prompt_end] + chunks[0]["text"]


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _iter_strings(item)
    elif isinstance(value, dict):
        for item in value.values():
            yield from _iter_strings(item)


def _map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return transform(value)
    if isinstance(value, list):
        return [_map_strings(item, transform) for item in value]
    if isinstance(value, dict):
        return {name: _map_strings(item, transform) for name, item in value.items()}
    return value
