"""smtplib gets the same results from `world.serve_smtp` as from aiosmtpd on a loopback socket."""

import asyncio
import datetime
import smtplib
import socket
import ssl
from collections.abc import Callable
from email import message_from_bytes, policy
from email.message import EmailMessage
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from aiosmtpd.smtp import SMTP, AuthResult

import retrylab

HOST = "127.0.0.1"
SENDER, RECIPIENT = "shop@example.com", "user@example.com"
RECEIPT = "Subject: receipt\r\n\r\nThank you."
TIMEOUT_SECONDS = 20
SHORT_TIMEOUT_SECONDS = 0.3


def open_client(port, client_class=smtplib.SMTP):
    return client_class(HOST, port, local_hostname="shop", timeout=TIMEOUT_SECONDS)


def send_receipt(port):
    with open_client(port) as client:
        return client.sendmail(SENDER, [RECIPIENT], RECEIPT)


def send_with_short_timeout(port):
    """Send a message, with a short timeout only for the reply to its content."""
    with open_client(port) as client:
        client.ehlo()
        client.mail(SENDER)
        client.rcpt(RECIPIENT)
        client.docmd("DATA")
        client.sock.settimeout(SHORT_TIMEOUT_SECONDS)
        client.send(f"{RECEIPT}\r\n.\r\n")
        return client.getreply()


def connect_with_short_timeout(port):
    smtplib.SMTP(HOST, port, local_hostname="shop", timeout=SHORT_TIMEOUT_SECONDS)


def send_twice(port):
    """Send two messages on one connection, and return each result or reply code."""
    results = []
    with open_client(port) as client:
        for _ in range(2):
            try:
                results.append(client.sendmail(SENDER, [RECIPIENT], RECEIPT))
            except smtplib.SMTPDataError as error:
                results.append(error.smtp_code)
    return results


def send_international_message(port):
    message = EmailMessage()
    message["From"], message["To"], message["Bcc"] = SENDER, "zoë@example.com", RECIPIENT
    message["Subject"] = "Reçu " * 30
    message.set_content(".\n..leading dots\n" + "A line of a long message.\n" * 2000)
    with open_client(port) as client:
        return client.send_message(message)


def send_empty_message(port):
    with open_client(port) as client:
        client.helo()
        commands = ["MAIL FROM:<>", f"RCPT TO:<{RECIPIENT}>", "DATA", "."]
        return [client.docmd(command) for command in commands]


def send_after_starttls(port):
    with open_client(port) as client:
        replies = [client.starttls(), client.mail(SENDER), client.login("shop", "any password")]
        return replies, client.has_extn("starttls"), client.sendmail(SENDER, RECIPIENT, RECEIPT)


def send_over_tls(port):
    with open_client(port, smtplib.SMTP_SSL) as client:
        client.ehlo()
        client.user, client.password = "shop", "any password"
        return client.auth("LOGIN", client.auth_login), client.sendmail(SENDER, RECIPIENT, RECEIPT)


def send_invalid_commands(port):
    with open_client(port) as client:
        client.ehlo()
        replies = [client.docmd(command) for command in ("DATA", "UNKNOWN", "RCPT TO:<a@b>")]
        return replies, client.sendmail(SENDER, RECIPIENT, RECEIPT)


def send_overlong_line(port):
    with open_client(port) as client:
        return client.sendmail(SENDER, RECIPIENT, RECEIPT + "x" * 1200)


def disconnect_during_message(port):
    client = open_client(port)
    client.ehlo()
    client.mail(SENDER)
    client.rcpt(RECIPIENT)
    client.docmd("DATA")
    client.send(RECEIPT)
    client.close()


class Row(NamedTuple):
    run_client: Callable
    fault: str = ""


ROWS = {
    "one message": Row(send_receipt),
    "two messages on one connection": Row(send_twice),
    "a long international message with a Bcc": Row(send_international_message),
    "an empty message": Row(send_empty_message),
    "STARTTLS and login": Row(send_after_starttls),
    "SMTP_SSL and login": Row(send_over_tls),
    "invalid commands": Row(send_invalid_commands),
    "a line that is too long": Row(send_overlong_line),
    "a disconnect during a message": Row(disconnect_during_message),
    "a refused connection": Row(send_receipt, "refuse at mail CONNECT"),
    "a 421 greeting": Row(send_receipt, "error-before at mail CONNECT"),
    "a lost greeting": Row(connect_with_short_timeout, "drop-response at mail CONNECT"),
    "a lost message": Row(send_with_short_timeout, "drop-request at mail DATA"),
    "a lost reply": Row(send_with_short_timeout, "drop-response at mail DATA"),
    "a close before the reply": Row(send_receipt, "cut-response at mail DATA"),
    "a 451 before acceptance": Row(send_twice, "error-before at mail DATA"),
    "a 451 after acceptance": Row(send_twice, "error-after at mail DATA"),
}


async def observe_client(row, port):
    """Return the result of `row`'s client, or the class and text of its exception."""
    try:
        return await asyncio.to_thread(row.run_client, port)
    except ConnectionRefusedError:
        return "ConnectionRefusedError"  # Its text depends on the operating system.
    except OSError as error:
        return type(error).__name__, str(error)


class ReferenceServer(SMTP):
    """An aiosmtpd session that causes `fault` once, and appends to `messages`."""

    def __init__(self, fault, messages, tls_context):
        self.fault, self.messages = fault, messages
        super().__init__(
            SimpleNamespace(handle_DATA=self.handle_message),
            hostname="mail",
            enable_SMTPUTF8=True,
            tls_context=tls_context,
            auth_require_tls=False,
            authenticator=lambda *args: AuthResult(success=True),
        )

    async def push(self, status):
        if self.fault == "error-before at mail CONNECT":
            await super().push("421 Service not available")
            self.transport.close()
        elif self.fault != "drop-response at mail CONNECT":
            await super().push(status)

    async def handle_message(self, server, session, envelope):
        kind, self.fault = self.fault.partition(" ")[0], ""
        if kind not in ("drop-request", "error-before"):
            message = message_from_bytes(envelope.content, policy=policy.default)
            subject = message.get("Subject", "")
            self.messages.append(
                (envelope.mail_from, envelope.rcpt_tos, subject, message.get_content())
            )
        if kind == "cut-response":
            self.transport.close()
        if kind in ("drop-request", "drop-response", "cut-response"):
            await asyncio.Event().wait()
        return "451 Local error in processing" if kind else "250 OK"


@pytest.fixture(scope="module")
def tls_context(require_dependency, tmp_path_factory):
    """A server context with a self-signed certificate, which smtplib accepts by default."""
    require_dependency(module="cryptography")
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=mail")
    validity = datetime.datetime(2020, 1, 1), datetime.datetime(2100, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *validity)
    pem = serialization.Encoding.PEM
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    path.write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(path)
    return context


async def run_on_aiosmtpd(row, tls_context):
    messages = []
    server = await asyncio.get_running_loop().create_server(
        lambda: ReferenceServer(row.fault, messages, tls_context),
        HOST,
        0,
        family=socket.AF_INET,
        ssl=tls_context if row.run_client is send_over_tls else None,
        start_serving=not row.fault.startswith("refuse"),  # The port is bound, without a listener.
    )
    try:
        return await observe_client(row, server.sockets[0].getsockname()[1]), messages
    finally:
        server.close()


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_simulator_matches_aiosmtpd(row, tls_context):
    async def scenario(world):
        mail = world.serve_smtp("mail")
        result = await observe_client(row, 25)
        await world.settle()
        return result, [
            (effect["sender"], effect["recipients"], effect["subject"], message.get_content())
            for effect, message in zip(world.effects("email"), mail.messages, strict=True)
        ]

    run = retrylab.run(scenario, row.fault)
    assert run.ok, run.message
    assert run.value == asyncio.run(run_on_aiosmtpd(row, tls_context))
