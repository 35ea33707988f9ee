"""Skip redundant work that every schedule would repeat. Behaviour must not change."""

from __future__ import annotations

import traceback
from functools import lru_cache
from typing import Any

import httpx

from retrylab.core.patching.attributes import Function, set_attribute
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.patches.primitives import intercept_calls

_real_extract_cookies = httpx.Cookies.extract_cookies
_parse_url = lru_cache(maxsize=256, typed=True)(httpx._urlparse.urlparse)


def _format_exc(loop: VirtualLoop, original: Function, /, *args: Any, **kwargs: Any) -> str:
    """Return "" while `loop` is cleaning up, and otherwise the traceback that `original` formats.

    Starlette formats a traceback whenever an app is cancelled, which takes a fifth of a small
    schedule's time.
    """
    return "" if loop.cleaning_up else original(*args, **kwargs)


def _extract_cookies(cookies: httpx.Cookies, response: httpx.Response) -> None:
    """Update `cookies` from `response` only if it has a Set-Cookie or Set-Cookie2 header.

    httpx would convert the headers of every response to an email message.
    """
    if "set-cookie" in response.headers or "set-cookie2" in response.headers:
        _real_extract_cookies(cookies, response)


PATCHES = [
    intercept_calls(traceback, "format_exc", _format_exc, real_threads=False),
    set_attribute(httpx.Cookies, "extract_cookies", _extract_cookies),
    # Schedules repeat the same URLs, and a parsed URL is an immutable tuple, so it can be cached.
    set_attribute(httpx._urls, "urlparse", _parse_url),
    set_attribute(httpx._urlparse, "urlparse", _parse_url),
]
