"""Adapts a WSGI app to ASGI. Each request runs in a separate thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from a2wsgi import WSGIMiddleware


def wrap_wsgi_app(app: Callable[..., Any]) -> Any:
    def call_wsgi_app(environ: dict[str, Any], start_response: Any) -> Any:
        # gunicorn sets this key too. Without it, Flask treats a chunked body as empty.
        environ["wsgi.input_terminated"] = True
        return app(environ, start_response)

    return WSGIMiddleware(cast(Any, call_wsgi_app))
