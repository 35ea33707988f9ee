import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import fakeredis
import httpx
import pytest
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from retrylab.idempotency import IdempotencyMiddleware, KeyStore

pytestmark = pytest.mark.anyio


async def return_body_size(request):
    return JSONResponse({"size": len(await request.body())}, 201)


def create_shop(handler=return_body_size, db=None, **options):
    server, calls = fakeredis.FakeServer(), []

    async def handle_request(request):
        calls.append(request)
        return await handler(request)

    store = KeyStore(db or fakeredis.FakeAsyncRedis(server=server))
    options["tenant"] = lambda scope: Headers(scope=scope).get("tenant", "ada")
    app = Starlette(
        routes=[Route("/{name}", handle_request, methods=["GET", "POST", "PATCH"])],
        middleware=[Middleware(IdempotencyMiddleware, store, **options)],
    )
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    client = httpx.AsyncClient(transport=transport, base_url="http://shop")

    def send_request(key="k", *, url="/charges", method="POST", headers=(), **body):
        keys = [] if key is None else [("Idempotency-Key", key)]
        return client.request(method, url, headers=[*keys, *headers], **body)

    return SimpleNamespace(app=app, post=send_request, calls=calls, redis_server=server)


async def test_replay_has_same_status_headers_and_body_without_cookie(db):
    async def return_binary(request):
        return Response(bytes(range(256)), 201, {"Location": "/1", "Set-Cookie": "session=1"})

    shop = create_shop(return_binary, db)
    first, repeat = await shop.post(), await shop.post()
    assert len(shop.calls) == 1
    assert (repeat.status_code, repeat.content) == (201, bytes(range(256)))
    assert repeat.headers["Location"] == "/1"
    assert repeat.headers["Idempotent-Replayed"] == "true"
    assert "Idempotent-Replayed" not in first.headers
    assert "Set-Cookie" in first.headers and "Set-Cookie" not in repeat.headers


@pytest.mark.parametrize(("bare", "quoted"), [("k", '"k"'), ('a"b\\', r'"a\"b\\"')])
async def test_quoted_and_unquoted_keys_are_equivalent(bare, quoted):
    shop = create_shop()
    await shop.post(bare)
    assert "Idempotent-Replayed" in (await shop.post(quoted)).headers


@pytest.mark.parametrize("key", [None, "", '""', '"open', '"a"b"', "k" * 256, "é".encode()])
async def test_missing_or_malformed_key_returns_400_without_running_handler(key):
    shop = create_shop()
    response = await shop.post(key)
    assert (response.status_code, shop.calls) == (400, [])
    assert "Idempotency-Key" in response.json()["detail"]


async def test_duplicate_key_header_returns_400():
    assert (await create_shop().post(headers=[("Idempotency-Key", "other")])).status_code == 400


async def test_get_and_optional_key_requests_bypass_middleware():
    shop = create_shop(required=False)
    for _ in range(2):
        await shop.post(None)
        await shop.post(method="GET")
    assert len(shop.calls) == 4


@pytest.mark.parametrize(
    "overrides",
    [{"json": [2, 1]}, {"url": "/refunds"}, {"url": "/charges?x=1"}, {"method": "PATCH"}],
)
async def test_key_reuse_with_different_request_returns_422(overrides):
    shop = create_shop()
    await shop.post(json=[1, 2])
    assert (await shop.post(**{"json": [1, 2], **overrides})).status_code == 422
    assert len(shop.calls) == 1


@pytest.mark.parametrize(
    ("first", "repeat"),
    [
        ({"json": {"a": {"x": 1, "y": 2}, "b": 3}}, {"json": {"b": 3, "a": {"y": 2, "x": 1}}}),
        ({"files": {"receipt": b"\xff"}},) * 2,
        ({"content": b"{\xff", "headers": [("Content-Type", "application/json")]},) * 2,
    ],
    ids=["field order", "multipart boundary", "broken JSON"],
)
async def test_equivalent_request_encoding_is_replayed(first, repeat):
    shop = create_shop()
    await shop.post(**first)
    assert "Idempotent-Replayed" in (await shop.post(**repeat)).headers


def make_json_request(text):
    return {"content": text, "headers": [("Content-Type", "application/json")]}


def make_form_request(text, boundary):
    content_type = f"multipart/form-data; boundary={boundary}"
    return {
        "content": text.replace("@", f"--{boundary}"),
        "headers": [("Content-Type", content_type)],
    }


@pytest.mark.parametrize(
    ("request_a", "request_b"),
    [
        (make_json_request("[1.000000000000000001]"), make_json_request("[1.000000000000000099]")),
        (make_json_request("[1.0]"), make_json_request(f"[1.{'0' * 40}1]")),
        (make_json_request("[1e400]"), make_json_request("[2e400]")),
        (make_json_request("[0.0]"), make_json_request("[1e-400]")),
        (make_json_request(f"[1e{'9' * 30}]"), make_json_request(f"[2e{'9' * 30}]")),
        (make_json_request('{"a": 2}'), make_json_request('{"a": 1, "a": 2}')),
        (make_form_request("@\nx\n@\ny\n@--", "A"), make_form_request("@\nx\n--\ny\n@--", "A")),
    ],
)
async def test_nearly_identical_requests_are_distinguished_in_either_order(request_a, request_b):
    shop = create_shop()
    for key, first, second in ("k1", request_a, request_b), ("k2", request_b, request_a):
        responses = [await shop.post(key, **request) for request in (first, second, first)]
        assert [response.status_code for response in responses] == [201, 422, 201]
    assert len(shop.calls) == 2


async def test_equivalent_json_number_is_replayed():
    shop = create_shop()
    await shop.post(**make_json_request("[100.0, 1.000000000000000001]"))
    repeat = await shop.post(**make_json_request("[1e2,1.00000000000000000100]"))
    assert "Idempotent-Replayed" in repeat.headers


PADDING = "x" * 20_000


def make_large_request(value="1.5", content_type="application/json", headers=(), **options):
    return {
        "content": f'{{"padding": "{PADDING}", "value": {value}}}',
        "headers": [("Content-Type", content_type), *headers],
        **options,
    }


async def test_identical_large_request_is_replayed_without_parsing(db, monkeypatch):
    await create_shop(db=db).post(**make_large_request())
    monkeypatch.delattr("retrylab.idempotency._compute_fingerprints")
    other_instance = create_shop(db=db)
    repeat = await other_instance.post(**make_large_request())
    assert (repeat.status_code, repeat.headers["Idempotent-Replayed"]) == (201, "true")
    assert not other_instance.calls


async def test_equivalent_large_request_is_replayed(db):
    shop = create_shop(db=db)
    await shop.post(**make_large_request())
    repeat = await shop.post(**make_json_request(f'{{"value":15e-1,"padding":"{PADDING}"}}'))
    assert "Idempotent-Replayed" in repeat.headers


@pytest.mark.parametrize(
    "overrides",
    [
        {"value": "1.6"},
        {"value": "1.500000000000000001"},
        {"value": '2, "value": 1.5'},
        {"content_type": "text/plain"},
        {"url": "/refunds"},
        {"url": "/charges?x=1"},
        {"method": "PATCH"},
    ],
)
async def test_different_large_request_returns_422(overrides):
    shop = create_shop()
    requests = make_large_request(), make_large_request(**overrides), make_large_request()
    assert [(await shop.post(**request)).status_code for request in requests] == [201, 422, 201]
    assert len(shop.calls) == 1


async def test_identical_large_request_with_other_credentials_returns_422():
    shop = create_shop()
    await shop.post(**make_large_request(headers=make_guest_headers()))
    repeat = await shop.post(**make_large_request(headers=make_guest_headers(value="grace")))
    assert (repeat.status_code, repeat.json()["code"]) == (422, "wrong-caller")


async def test_large_request_is_replayed_from_record_without_raw_hash(db):
    shop = create_shop(db=db)
    await shop.post(**make_large_request())
    assert await db.hdel("idempotency:ada:k", "raw") == 1
    assert "Idempotent-Replayed" in (await shop.post(**make_large_request())).headers
    assert (await shop.post(**make_large_request("2"))).status_code == 422


async def test_large_request_follows_redirect_that_changes_only_scheme():
    async def redirect_to_https(request):
        if request.url.scheme == "http":
            return Response(None, 308, {"Location": str(request.url.replace(scheme="https"))})
        return Response("paid")

    shop = create_shop(redirect_to_https)
    for _ in range(2):
        assert (await shop.post(**make_large_request(follow_redirects=True))).text == "paid"
    assert len(shop.calls) == 2


@pytest.fixture
async def shop_with_0_1_records(db):
    """Return an app whose Redis `db` has records written by retrylab 0.1."""
    stored = json.loads(Path(__file__).with_name("released_records.json").read_bytes())
    for name, fields in stored.items():
        await db.hset(name, mapping=fields)
    return create_shop(db=db)


async def test_version_0_1_records_replay_only_for_matching_requests(shop_with_0_1_records):
    async def get_text_or_status(key, url="/pay", **request):
        response = await shop_with_0_1_records.post(key, url=url, **request)
        return response.text if response.is_success else response.status_code

    assert (
        await get_text_or_status("plain", "/pay?x=1", **make_json_request('{"a":"é","b":1.5}'))
        == "old"
    )
    assert (
        await get_text_or_status("precise", **make_json_request('{"eth": 1.000000000000000001}'))
        == "old"
    )
    assert await get_text_or_status("form", **make_form_request("@\r\n\r\nx\r\n@--", "B")) == "old"
    assert await get_text_or_status("text", content="x") == "old"
    assert await get_text_or_status("precise", **make_json_request('{"eth": 1.1}')) == 422
    assert await get_text_or_status("text", content="y") == 422
    assert not shop_with_0_1_records.calls
    assert await get_text_or_status("moved", "/pay/", **make_json_request("{}")) == 307
    assert await get_text_or_status("moved", **make_json_request("{}")) == '{"size":2}'


async def test_takeover_does_not_add_exact_fingerprint_to_version_0_1_record(db):
    await KeyStore(db, lease=0.001).claim("ada", "k", "f")
    await asyncio.sleep(0.02)
    store = KeyStore(db)
    await store.complete(await store.claim("ada", "k", "f", exact="second"), b"done")
    assert await store.claim("ada", "k", "f", exact="first") == b"done"


@pytest.mark.parametrize("status", [307, 308])
async def test_redirect_chain_runs_once_and_is_replayed(status):
    redirect_targets = {
        "http://shop/a": "b",
        "http://shop/b": "https://shop/b",
        "https://shop/b": "/c?x=%20",
    }

    async def redirect_or_pay(request):
        location = redirect_targets.get(str(request.url))
        return Response(None, status, {"Location": location}) if location else Response("paid")

    shop = create_shop(redirect_or_pay)
    for _ in range(2):
        assert (await shop.post(url="/a", json=1, follow_redirects=True)).text == "paid"
    for url in ("/a", "https://shop/c?x=%20", "/refunds"):
        assert (await shop.post(url=url, json=2)).status_code == 422
    assert len(shop.calls) == 4


async def test_self_redirecting_handler_runs_once():
    async def redirect_to_self(request):
        return Response(None, 307, {"Location": str(request.url)})

    shop = create_shop(redirect_to_self)
    with pytest.raises(httpx.TooManyRedirects):
        await shop.post(follow_redirects=True)
    assert len(shop.calls) == 1


async def test_keys_are_scoped_to_tenant():
    shop = create_shop()
    await shop.post()
    await shop.post(headers=[("Tenant", "grace")])
    assert len(shop.calls) == 2


async def test_in_flight_repeat_returns_409_with_retry_after():
    async def send_repeated_request(request):
        repeat = await shop.post()
        return JSONResponse([repeat.status_code, repeat.headers["Retry-After"]])

    shop = create_shop(send_repeated_request)
    assert (await shop.post()).json() == [409, "1"]


@pytest.mark.parametrize(("status", "expected_call_count"), [(402, 1), (500, 1), (429, 2)])
async def test_only_release_on_status_releases_key(status, expected_call_count):
    async def return_status(request):
        return Response(status_code=status)

    shop = create_shop(return_status, release_on={429})
    assert [(await shop.post()).status_code for _ in range(2)] == [status, status]
    assert len(shop.calls) == expected_call_count


async def test_handler_exception_is_reraised_and_stored_as_500():
    async def raise_error(request):
        raise KeyError("The handler failed after a possible side effect.")

    shop = create_shop(raise_error)
    raising_client = httpx.AsyncClient(transport=httpx.ASGITransport(shop.app))
    with pytest.raises(KeyError):
        await raising_client.post("http://shop/charges", headers={"Idempotency-Key": "k"})
    assert ((await shop.post()).status_code, len(shop.calls)) == (500, 1)


async def test_failing_background_task_does_not_change_stored_response():
    async def respond_with_failing_task(request):
        return Response("paid", 201, background=BackgroundTask(int, "not a number"))

    shop = create_shop(respond_with_failing_task)
    assert [(await shop.post()).text for _ in range(2)] == ["paid", "paid"]


async def test_streamed_response_is_stored_after_client_disconnects():
    async def stream_response(request):
        async def generate_chunks():
            for chunk in ("a", "b"):
                await asyncio.sleep(0.01)
                yield chunk

        return StreamingResponse(generate_chunks())

    shop = create_shop(stream_response)
    incoming = [{"type": "http.request"}, {"type": "http.disconnect"}]

    async def receive_message():
        return incoming.pop(0)

    scope = {"type": "http", "method": "POST", "path": "/charges"}
    await shop.app(
        {**scope, "headers": [(b"idempotency-key", b"k")]}, receive_message, asyncio.Queue().put
    )
    assert ((await shop.post()).text, len(shop.calls)) == ("ab", 1)


async def test_chunked_body_is_buffered_up_to_max_body():
    async def generate_body(count):
        for _ in range(count):
            yield b"12345"

    shop = create_shop(max_body=10)
    assert (await shop.post(content=generate_body(3))).status_code == 413
    assert (await shop.post(content=generate_body(2))).json() == {"size": 10}


async def test_redis_outage_returns_503_without_running_handler():
    shop = create_shop()
    shop.redis_server.connected = False
    assert ((await shop.post()).status_code, shop.calls) == (503, [])


async def test_response_is_sent_if_it_cannot_be_stored(caplog):
    async def disconnect_redis(request):
        shop.redis_server.connected = False
        return Response("paid", 201)

    shop = create_shop(disconnect_redis)
    assert (await shop.post()).text == "paid"
    assert "Could not record" in caplog.text


def make_guest_headers(name="Authorization", value="ada"):
    return [("Tenant", ""), (name, value)]


@pytest.mark.parametrize(
    "name",
    [
        "Authorization",
        "Proxy-Authorization",
        "Cookie",
        "X-API-Key",
        "apikey",
        "X-Auth-Token",
        "X-Amz-Security-Token",
        "Ocp-Apim-Subscription-Key",
        "Cf-Access-Jwt-Assertion",
        "X-Forwarded-Client-Cert",
        "X-Forwarded-User",
        "X-Session-Id",
    ],
)
async def test_empty_tenant_rejects_key_with_different_credentials(name):
    shop = create_shop()
    await shop.post(headers=make_guest_headers(name, "ada"))
    for headers in (make_guest_headers(name, "grace"), [("Tenant", "")]):
        response = await shop.post(headers=headers)
        assert (response.status_code, response.json()["code"]) == (422, "wrong-caller")
    replay = await shop.post(headers=make_guest_headers(name, "ada"))
    assert (replay.status_code, len(shop.calls)) == (201, 1)


@pytest.mark.parametrize(
    "name",
    ["User-Agent", "traceparent", "X-Request-Id", "X-Forwarded-For", "X-Stainless-Retry-Count"],
)
async def test_empty_tenant_ignores_non_credential_headers(name):
    shop = create_shop()
    await shop.post(headers=make_guest_headers(name, "1"))
    assert "Idempotent-Replayed" in (await shop.post(headers=make_guest_headers(name, "2"))).headers


async def test_empty_tenant_ignores_cookie_order():
    shop = create_shop()
    await shop.post(headers=make_guest_headers("Cookie", "a=1; b=2"))
    replay = await shop.post(headers=[*make_guest_headers("Cookie", "b=2"), ("Cookie", "a=1")])
    assert "Idempotent-Replayed" in replay.headers


async def test_named_tenant_replays_after_token_refresh():
    shop = create_shop()
    await shop.post(headers=[("Authorization", "expired")])
    replay = await shop.post(headers=[("Authorization", "refreshed")])
    assert "Idempotent-Replayed" in replay.headers


async def test_redirect_does_not_expose_final_response_to_other_credentials():
    async def redirect_first_request(request):
        if request.url.path == "/a":
            return Response(None, 307, {"Location": "/b"})
        return Response("paid")

    shop = create_shop(redirect_first_request)
    assert (
        await shop.post(url="/a", headers=make_guest_headers(), follow_redirects=True)
    ).is_success
    for url in ("/a", "/b"):
        response = await shop.post(url=url, headers=make_guest_headers(value="grace"))
        assert response.status_code == 422
    assert len(shop.calls) == 2


@pytest.mark.parametrize("key", ["without-exact", "with-exact"])
async def test_version_0_1_records_of_empty_tenant_are_replayed(shop_with_0_1_records, key):
    response = await shop_with_0_1_records.post(
        key, json={"cents": 1.5}, headers=make_guest_headers()
    )
    assert (response.text, shop_with_0_1_records.calls) == ("old", [])


@pytest.mark.parametrize("chunks", [[b"x" * 11], [b"x" * 6] * 2, [b"a" * 6, b"b" * 6, b"c" * 6]])
async def test_oversized_response_is_sent_once_and_not_stored(db, chunks):
    async def export_data(request):
        if len(chunks) == 1:
            return Response(chunks[0], 201, {"Location": "/1"})
        return StreamingResponse(iter(chunks), 201, {"Location": "/1"})

    shop = create_shop(export_data, db, max_response=10)
    first = await shop.post()
    assert (first.status_code, first.headers["Location"]) == (201, "/1")
    assert first.content == b"".join(chunks)
    repeat = await shop.post()
    assert (repeat.status_code, repeat.json()["code"]) == (507, "response-too-large")
    assert len(shop.calls) == 1


async def test_response_of_exactly_max_response_bytes_is_replayed():
    shop = create_shop(max_response=len('{"size":0}'))
    await shop.post()
    assert (await shop.post()).json() == {"size": 0}


async def test_oversized_response_with_release_on_status_releases_key():
    async def return_429(request):
        return Response(b"x" * 11, 429)

    shop = create_shop(return_429, max_response=10, release_on={429})
    assert [(await shop.post()).status_code for _ in range(2)] == [429, 429]


async def test_oversized_response_is_streamed_and_handler_survives_disconnect():
    events = []

    async def generate_chunks():
        for index in range(3):
            events.append(f"generated {index}")
            yield b"x" * 11

    async def export_data(request):
        return StreamingResponse(generate_chunks())

    requests = asyncio.Queue()
    requests.put_nowait({"type": "http.request"})

    async def send_message(message):
        if message["type"] == "http.response.body":
            events.append("disconnected")
            raise OSError

    scope = {"type": "http", "method": "POST", "path": "/export", "asgi": {"spec_version": "2.4"}}
    scope["headers"] = [(b"idempotency-key", b"k")]
    await create_shop(export_data, max_response=10).app(scope, requests.get, send_message)
    assert events == ["generated 0", "disconnected", "generated 1", "generated 2"]
