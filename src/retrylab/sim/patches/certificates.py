"""Defer the loading of TLS certificates until an `SSLContext` is used.

Every new client loads certificates, which takes longer than a schedule, and simulated connections
do not use TLS. A load is deferred only if the same load has succeeded before. The context is then
used after the run, if at all.
"""

from __future__ import annotations

import os
from functools import partial
from ssl import SSLContext
from typing import Any

from retrylab.core.patching.attributes import Function
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.patches.primitives import intercept_calls

_METHODS_NEEDING_CERTIFICATES = ("wrap_socket", "wrap_bio", "get_ca_certs", "cert_store_stats")
_successful_loads: set[str] = set()


def _defer_load(
    _: VirtualLoop, original: Function, context: SSLContext, /, *args: Any, **kwargs: Any
) -> None:
    load = partial(original, context, *args, **kwargs)
    key = repr((original, args, kwargs, os.getcwd()))
    if key not in _successful_loads:
        load()
        _successful_loads.add(key)
        return
    vars(context).setdefault("_deferred_loads", []).append(load)
    for name in _METHODS_NEEDING_CERTIFICATES:
        vars(context)[name] = partial(_load_certificates_and_call, context, name)


def _load_certificates_and_call(
    context: SSLContext, name: str, /, *args: Any, **kwargs: Any
) -> Any:
    deferred_loads = vars(context)["_deferred_loads"]
    while deferred_loads:
        load = deferred_loads.pop()
        load()
    return getattr(type(context), name)(context, *args, **kwargs)


PATCHES = [
    intercept_calls(SSLContext, name, _defer_load)
    for name in ("load_verify_locations", "set_default_verify_paths")
]
