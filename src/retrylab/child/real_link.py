"""The link to the parent of a live process, whose threads run concurrently in real time."""

from __future__ import annotations

import queue
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from retrylab.child.link import Action, Link
from retrylab.core.processes.messages import ChildRequest, MessageChannel, ParentEvent
from retrylab.core.processes.process_tree import kill_tree


class RealTimeLink(Link):
    """A `Link` that sends each request immediately, and receives events on a daemon thread."""

    def __init__(self, channel: MessageChannel) -> None:
        super().__init__()
        self._channel = channel
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outgoing: queue.SimpleQueue[ChildRequest] = queue.SimpleQueue()
        self._send_lock = threading.Lock()
        self.event_handlers["deliver_signal"] = self._deliver_signal
        threading.Thread(target=self._receive_messages, daemon=True).start()

    def wait_for_message(self) -> Any:
        """Return the parent's next message that is not an event."""
        return self._messages.get()

    def send_request(self, request: ChildRequest) -> None:
        # A finalizer may call this method during a send, so the lock's owner drains the queue.
        self._outgoing.put(request)
        while not self._outgoing.empty() and self._send_lock.acquire(blocking=False):
            try:
                with suppress(queue.Empty, OSError):
                    self._channel.send_message(self._outgoing.get_nowait())
            finally:
                self._send_lock.release()

    def create_action_queue(self) -> tuple[Callable[[Action], object], Callable[[], Action]]:
        actions: queue.SimpleQueue[Action] = queue.SimpleQueue()
        return actions.put, actions.get

    def _receive_messages(self) -> None:
        with suppress(EOFError):
            while True:
                message = self._channel.receive_message()
                if isinstance(message, ParentEvent):
                    self.event_handlers[message.name](*message.args)
                else:
                    self._messages.put(message)
        kill_tree(psutil.Process())

    def _deliver_signal(self, signal_number: int, request_id: int) -> None:
        """Raise `signal_number` in the caller of `request_id`, and then inform the parent.

        A signal from the parent could arrive at any later line, and Windows would not deliver it.
        """

        def raise_signal() -> None:
            try:
                if hasattr(signal, "pthread_kill"):  # Only the main thread runs signal handlers.
                    signal.pthread_kill(threading.main_thread().ident or 0, signal_number)
                else:
                    signal.raise_signal(signal_number)
            except BaseException:
                self.notify_parent("abandon_request", request_id)
                raise
            self.notify_parent("mark_signal_delivered")

        if call := self.pending_calls.get(request_id):
            call.run_in_caller(raise_signal)
        else:
            raise_signal()
