"""Tests of retry libraries and vendor SDKs, each used as its documentation recommends."""

import asyncio
import importlib
import json
from functools import partial

import httpx
import pytest
import tenacity
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

import retrylab

HTTP_FAULTS = ["refuse", "drop-request", "drop-response", "error-before", "error-after"]


@pytest.fixture
def dependency_importer(require_dependency):
    """Provide a function that imports an optional dependency if it is installed."""

    def import_dependency(name):
        require_dependency(module=name)
        return importlib.import_module(name)

    return import_dependency


def make_vendor_app(process):
    async def create_payment_intent(request):
        key = request.headers.get("idempotency-key")
        if not key or await process.redis.set(key, 1, nx=True):
            await process.effect("charge")
        return JSONResponse({"id": "pi_1", "object": "payment_intent"})

    async def create_chat_completion(request):
        await process.effect("charge")
        if not (await request.json()).get("stream"):
            return JSONResponse({"choices": [{"message": {"content": "hi"}}]})
        chunks = [json.dumps({"choices": [{"delta": {"content": token}}]}) for token in "hi"]
        chunks.append("[DONE]")
        events = (f"data: {chunk}\n\n" for chunk in chunks)
        return StreamingResponse(events, media_type="text/event-stream")

    routes = [
        Route("/v1/payment_intents", create_payment_intent, methods=["POST"]),
        Route("/v1/chat/completions", create_chat_completion, methods=["POST"]),
    ]
    return Starlette(routes=routes)


def explore_agent(agent_main):
    async def scenario(world):
        world.serve("vendor", make_vendor_app)
        await world.spawn("agent", agent_main)
        await world.settle()
        assert len(world.effects("charge")) == 1

    return retrylab.explore(scenario, 2, faults=HTTP_FAULTS)


def is_double_charge(result):
    """Return whether the counterexample of `result` is two charges after a dropped response."""
    counterexample = result.counterexample
    return (
        counterexample
        and len(counterexample.effects()) == 2
        and counterexample.plan.faults[0].kind == "drop-response"
    )


@pytest.mark.parametrize("library", ["tenacity", "stamina"])
def test_retry_decorator_duplicates_charge_without_idempotency_key(library, dependency_importer):
    if library == "stamina":
        retry_decorator = dependency_importer("stamina").retry(on=httpx.HTTPError)
    else:
        stop = tenacity.stop_after_delay(60)
        wait = tenacity.wait_random_exponential()
        retry_decorator = tenacity.retry(stop=stop, wait=wait)

    @retry_decorator
    async def send_payment(client, headers):
        (await client.post("/v1/payment_intents", headers=headers)).raise_for_status()

    assert is_double_charge(
        explore_agent(lambda process: send_payment(process.client("vendor"), {}))
    )
    result = explore_agent(
        lambda process: send_payment(process.client("vendor"), {"Idempotency-Key": "k"})
    )
    assert result.ok, result


def test_tenacity_deadline_uses_virtual_time():
    @tenacity.retry(stop=tenacity.stop_after_delay(3600), wait=tenacity.wait_fixed(60))
    async def raise_os_error():
        raise OSError

    async def scenario(world):
        with pytest.raises(tenacity.RetryError):
            await raise_os_error()
        return world.now

    assert retrylab.run(scenario).value == 3600


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("library", [None, "httpx", "httpx2"])
def test_async_openai_sdk_resends_request_after_dropped_response(
    dependency_importer, stream, library
):
    openai = dependency_importer("openai")
    http_module = dependency_importer(library) if library else None

    async def request_completion(process):
        client = None
        if http_module:
            client = http_module.AsyncClient(transport=process.transport("vendor"))
        sdk = openai.AsyncOpenAI(api_key="none", base_url="https://vendor/v1", http_client=client)
        response = await sdk.chat.completions.create(model="m", messages=[], stream=stream)
        if stream:
            assert [chunk.choices[0].delta.content async for chunk in response] == ["h", "i"]
        else:
            assert response.choices[0].message.content == "hi"

    result = explore_agent(request_completion)
    assert is_double_charge(result), result


def test_blocking_openai_sdk_resends_request_after_dropped_response(dependency_importer):
    sdk = dependency_importer("openai").OpenAI(api_key="none", base_url="https://vendor/v1")
    request_completion = partial(sdk.chat.completions.create, model="m", messages=[])
    assert is_double_charge(explore_agent(lambda process: asyncio.to_thread(request_completion)))


@pytest.mark.parametrize("blocking", [False, True])
def test_stripe_sdk_reuses_idempotency_key_only_in_internal_retries(
    dependency_importer, monkeypatch, blocking
):
    stripe = dependency_importer("stripe")
    monkeypatch.setattr(stripe, "enable_telemetry", False)

    async def send_payment(process, retries=2):
        addresses = {"api": "https://vendor"}
        order = {"amount": 5, "currency": "usd"}
        sdk = stripe.StripeClient("none", base_addresses=addresses, max_network_retries=retries)
        intents = sdk.v1.payment_intents
        intent = intents.create(order) if blocking else await intents.create_async(order)
        assert intent.id == "pi_1"

    result = explore_agent(send_payment)
    assert result.ok, result
    pay_with_retry = tenacity.retry(stop=tenacity.stop_after_attempt(3))(send_payment)
    assert is_double_charge(explore_agent(lambda process: pay_with_retry(process, retries=0)))
