"""The implementation of the `Process` API in a child process."""

from __future__ import annotations

import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from retrylab.child.link import Link, RemoteTermination
from retrylab.core.clients.factory import Channel
from retrylab.core.execution.diagnosis import make_exception_data
from retrylab.core.execution.frames import filter_user_frames
from retrylab.core.execution.remote_frames import pack_frames
from retrylab.core.execution.termination import Cause
from retrylab.core.processes.serialization import pack_fields
from retrylab.core.stores.redis_command import REDIS_PORT

if TYPE_CHECKING:
    from httpx import AsyncBaseTransport
    from redis.asyncio import Redis


class ChildBackend:
    """A `Backend` that forwards each operation through `link`."""

    def __init__(self, link: Link) -> None:
        self.link = link

    @property
    def name(self) -> str:
        return socket.gethostname()

    # The clients are imported lazily, because most apps create their own.

    def create_transport(self, channel: Channel) -> AsyncBaseTransport:
        from retrylab.child.provided_clients import ChannelTransport

        return ChannelTransport(channel)

    def create_redis(self, decode_responses: bool, resend: bool) -> Redis:
        from retrylab.core.clients.redis_options import connect_redis

        return connect_redis(REDIS_PORT, decode_responses, resend=resend, has_limits=resend)

    def halt_run(self, cause: Cause, message: str) -> NoReturn:
        RemoteTermination(self.link).halt_run(cause, message)

    async def perform_effect(self, name: str, data: dict[str, Any]) -> int:
        return int(await self.link.call_parent_async("perform_effect", name, pack_fields(data)))

    async def take_step(self, name: str) -> None:
        await self.link.call_parent_async("take_step", name)

    def record_note(self, text: str) -> None:
        self.link.notify_parent("record_note", text)

    def record_exception(self, text: str, data: dict[str, Any]) -> None:
        """Record the exception that is being handled, at the location that raised it."""
        frames = filter_user_frames(traceback.walk_tb(sys.exc_info()[2]))
        self.link.notify_parent("record_exception", text, data, stack=pack_frames(frames))

    def record_thread_errors(self) -> None:
        """Record in the trace every exception that ends a thread from now on."""

        def record_thread_error(details: Any) -> None:
            if details.exc_type is not SystemExit:
                text = f"a thread raises {details.exc_type.__name__}"
                self.record_exception(text, make_exception_data(details.exc_value))

        threading.excepthook = record_thread_error

    def add_crash_callback(self, callback: Callable[[], object]) -> None:
        """Do nothing: the operating system releases the resources of a killed process."""
