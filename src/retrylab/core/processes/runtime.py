"""The interface that the simulator and live mode each implement. Both share all other run code."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from retrylab.core.clients.database import Database, Schema
from retrylab.core.clients.factory import Connector
from retrylab.core.http.call import HttpCall
from retrylab.core.processes.import_string import ImportString
from retrylab.core.processes.mail_service import MailService
from retrylab.core.processes.process import Main, MakeApp
from retrylab.core.processes.supervisor import ProcessHandle, ProcessInstance


class Server(ProcessHandle, Protocol):
    """The process of one instance of a service."""

    @property
    def is_busy(self) -> bool:
        """Return whether the server has work in progress that `World.settle` must wait for."""

    def accept_call(self, call: HttpCall) -> None: ...


class Runtime(Protocol):
    """Creates processes and databases.

    Each `prepare_` method returns a launch function, which a supervisor calls at every start.
    """

    @property
    def connector(self) -> Connector:
        """Return the `Connector` for the scenario's clients."""

    def create_database(self, schema: Schema, server: str | None) -> Database: ...

    def start_mail_service(self, service: MailService) -> None:
        """Start accepting SMTP connections for `service`."""

    def prepare_service(
        self, name: str, make_app: MakeApp | ImportString, instances: int, env: dict[str, str]
    ) -> Callable[[ProcessInstance], Server]: ...

    def prepare_job(
        self,
        name: str,
        main: Main | ImportString,
        result_future: asyncio.Future[Any],
        env: dict[str, str],
    ) -> Callable[[ProcessInstance], ProcessHandle]:
        """Return the launch function of the job `name`.

        When `main` ends, its process sets `result_future` and exits.
        """
