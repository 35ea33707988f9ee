"""Tests of `world.serve_smtp`. tests/conformance compares it with aiosmtpd on a socket."""

import asyncio
import logging
import smtplib
import ssl
from contextlib import suppress

import pytest

import retrylab
from retrylab.core.faults.plan import NETWORK_FAULTS
from retrylab.sim.connections import get_connections
from retrylab.views.fault_options import FaultOptions

RECEIPT = ("shop@example.com", ["user@example.com"], "Subject: receipt\r\n\r\nThank you.")


def send_receipt(host="localhost", **options):
    with smtplib.SMTP(host, **options) as client:
        client.sendmail(*RECEIPT)


async def send_with_retries(process):
    for _ in range(3):
        with suppress(OSError):
            return send_receipt(timeout=2)


def make_scenario(main, **options):
    async def scenario(world):
        world.serve_smtp("mail", **options)
        result = await world.spawn("job", main)
        await world.settle()
        return result

    return scenario


def test_message_is_an_effect_and_has_named_steps():
    run = retrylab.run(make_scenario(send_with_retries))
    assert [(effect.lane, effect.data) for effect in run.effects("email")] == [
        ("mail", {"sender": RECEIPT[0], "recipients": RECEIPT[1], "subject": "receipt"})
    ]
    assert list(map(str, run.steps)) == [
        "job call mail CONNECT #1",
        "mail CONNECT #1",
        "job call mail DATA #1",
        "mail DATA #1",
        "job return #1",
    ]
    assert [request.status for request in run.requests("mail")] == [220, 250]
    assert {request.where.file for request in run.requests("mail")} == {__file__}


EMAIL_COUNTS = {
    "refuse at mail CONNECT": 1,
    "drop-response at mail CONNECT": 1,
    "error-before at mail CONNECT": 1,
    "delay at mail CONNECT": 1,
    "drop-request at mail DATA": 1,
    "error-before at mail DATA": 1,
    "delay for 1s at mail DATA": 1,
    "delay at mail DATA": 2,
    "delay for 10m at mail DATA": 2,
    "drop-response at mail DATA": 2,
    "error-after at mail DATA": 2,
    "cut-response at mail DATA": 2,
    "duplicate at mail DATA": 2,
    "crash at job call mail DATA": 1,
    "stall for 10m at job call mail DATA": 1,
    "crash at job return": 2,
}


@pytest.mark.parametrize(("plan", "expected_count"), EMAIL_COUNTS.items())
def test_fault_determines_email_count_and_is_drawn_at_its_step(plan, expected_count):
    run = retrylab.run(make_scenario(send_with_retries), plan)
    assert run.ok, run.message
    assert len(run.effects("email")) == expected_count
    (fault,) = run.plan
    assert any(event.fault == fault.kind and fault.step in event.steps for event in run.trace)
    assert not run.output


def test_every_network_fault_has_a_test_case():
    assert {plan.split()[0] for plan in EMAIL_COUNTS} >= set(NETWORK_FAULTS)


def test_search_finds_the_duplicate_after_a_lost_reply():
    async def scenario(world):
        await make_scenario(send_with_retries)(world)
        assert len(world.effects("email")) == 1

    result = retrylab.explore(scenario, max_faults=1, faults=NETWORK_FAULTS)
    assert str(result.counterexample.plan) == "drop-response at mail DATA #1"
    assert "DATA  receipt" in str(result.counterexample)
    assert "250 OK  [drop-response]" in str(result.counterexample)


def test_faults_argument_restricts_the_fault_kinds():
    run = retrylab.run(make_scenario(send_with_retries, faults=["duplicate"]))
    kinds = {site.step.what: site.kinds for site in run.sites if site.step.who == "mail"}
    assert kinds == {"CONNECT": (), "DATA": ("duplicate",)}


def test_client_without_timeout_waits_for_the_idle_timeout():
    async def main(process):
        with pytest.raises(smtplib.SMTPServerDisconnected):
            send_receipt()

    run = retrylab.run(make_scenario(main), "drop-response at mail DATA")
    assert run.ok, run.message
    assert run.requests("mail")[1].ended == pytest.approx(300, abs=1)


def test_server_writes_nothing_to_the_client_log(caplog):
    async def main(process):
        with smtplib.SMTP("smtp.example.com", 587) as client:
            client.starttls(context=ssl.create_default_context())
            return client.login("shop", "any password")[0]

    with caplog.at_level(logging.DEBUG, "mail.log"):
        assert retrylab.run(make_scenario(main)).value == 235
    assert not caplog.records


def test_host_selects_among_several_mail_services():
    async def scenario(world):
        world.serve_smtp("smtp.example.com")
        world.serve_smtp("backup.example.com")
        send_receipt("Backup.example.com:2525")
        send_receipt("localhost")

    run = retrylab.run(scenario)
    assert [effect.lane for effect in run.effects("email")] == ["backup.example.com"]
    assert run.status == "no verdict"
    assert "smtp.example.com, backup.example.com" in run.message


def test_missing_mail_service_gives_no_verdict_even_if_errors_are_caught():
    async def scenario(world):
        await world.spawn("job", send_with_retries)

    run = retrylab.run(scenario)
    assert run.status == "no verdict"
    assert "world.serve_smtp('localhost')" in run.message


def test_invalid_and_duplicate_names_are_rejected():
    async def scenario(world):
        world.serve_smtp("mail")
        with pytest.raises(ValueError, match="'mail'"):
            world.serve_smtp("mail")
        with pytest.raises(ValueError, match="'mail'"):
            world.serve("mail", lambda process: None)
        with pytest.raises(ValueError, match="whitespace"):
            world.serve_smtp("mail server")

    run = retrylab.run(scenario)
    assert run.ok, run.message


@pytest.mark.parametrize("write_size", [1, 7, 1000])
def test_pipe_accepts_writes_with_arbitrary_boundaries(write_size):
    transaction = (
        b"MAIL FROM:<a@x>\r\nRCPT TO:<b@x>\r\ndata\r\nSubject: s\r\n\r\nDATA\r\n..\r\n.\r\n"
    )
    script = b"HELO shop\r\n" + 2 * transaction + b"QUIT\r\n"

    async def main(process):
        connections, reader = get_connections(asyncio.get_running_loop()), asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        pipe = await connections.listeners["mail"](connections, protocol)
        for start in range(0, len(script), write_size):
            pipe.write(script[start : start + write_size])
            await pipe.flush_writes()
        return [int(line[:3]) async for line in reader]

    run = retrylab.run(make_scenario(main), "error-before at mail DATA #1")
    assert run.value == [220, 250, 250, 250, 354, 451, 250, 250, 354, 250, 221]
    assert len(run.effects("email")) == 1


def test_viewer_describes_faults_in_smtp_terms():
    run = retrylab.run(make_scenario(send_with_retries))
    options = FaultOptions(kinds=(*NETWORK_FAULTS, "cut-response"))
    kinds_by_step = options.get_kinds_by_step(run)
    assert [step.what for step in kinds_by_step] == ["CONNECT", "DATA"]
    for step, kinds in kinds_by_step.items():
        assert options.describe_step_kinds(step).keys() == set(kinds) - {"refuse"}


def test_run_ends_while_a_thread_waits_for_a_reply():
    async def scenario(world):
        world.serve_smtp("mail")
        world.spawn("job", lambda process: asyncio.to_thread(send_receipt))
        await asyncio.sleep(1)

    run = retrylab.run(scenario, "drop-response at mail DATA")
    assert run.ok, run.message
    assert len(run.effects("email")) == 1
