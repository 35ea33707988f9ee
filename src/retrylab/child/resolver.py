"""Name resolution for a child process. Each host gets a loopback address, with no DNS query."""

from __future__ import annotations

import asyncio
import ipaddress
import socket
import sys
import urllib.request
from typing import Any, NoReturn

from retrylab.child.patching import apply_patches, replace_function, route_calls
from retrylab.core.patching.attributes import Function, set_attribute

_FIRST_ADDRESS = ipaddress.IPv4Address("127.1.0.1")
_addresses: dict[str, str] = {}
"""Maps each host name that has been resolved to its address."""


def _resolve_host(host: str | bytes) -> str:
    name = (host.decode() if isinstance(host, bytes) else host).rstrip(".").lower()
    try:
        return str(ipaddress.ip_address(name))
    except ValueError:
        if name in ("", "localhost"):
            return "127.0.0.1"
        return _addresses.setdefault(name, str(_FIRST_ADDRESS + len(_addresses)))


def get_host_and_port(address: Any) -> tuple[str, int | None]:
    """Return the host name and port of the socket `address`. A Unix socket's port is None."""
    if not isinstance(address, tuple):
        return str(address), None
    host, port = address[:2]
    names = [name for name, resolved in _addresses.items() if resolved == host]
    return (names[0] if names else host), port


def _get_address_info(original: Function, host: Any, *args: Any, **kwargs: Any) -> Any:
    return original(host and _resolve_host(host), *args, **kwargs)


async def _get_address_info_async(loop: object, host: Any, port: Any, **options: Any) -> Any:
    """Implement `loop.getaddrinfo` without a thread, because resolving a name does not block."""
    return socket.getaddrinfo(host, port, **options)


def _raise_unknown_host(*args: object) -> NoReturn:
    raise socket.herror(1, "Unknown host")


def install_resolver() -> None:
    # aiohttp would resolve names with this C library, if it is installed.
    sys.modules["aiodns"] = None  # type: ignore[assignment]
    apply_patches(
        route_calls(socket, "getaddrinfo", _get_address_info),
        set_attribute(asyncio.BaseEventLoop, "getaddrinfo", _get_address_info_async),
        replace_function(socket, "gethostbyname", _resolve_host),
        replace_function(
            socket, "gethostbyname_ex", lambda host: (host, [], [_resolve_host(host)])
        ),
        replace_function(socket, "gethostbyaddr", _raise_unknown_host),
        replace_function(socket, "getnameinfo", lambda address, _: (address[0], str(address[1]))),
        # The host's proxy settings do not apply to the run's network.
        replace_function(urllib.request, "getproxies", dict),
        replace_function(urllib.request, "proxy_bypass", lambda *args, **kwargs: True),
    )
