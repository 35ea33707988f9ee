import asyncio
import math

import pytest
import redis.exceptions

from retrylab.idempotency import Claim, InFlight, KeyReused, KeyStore

pytestmark = pytest.mark.anyio


@pytest.fixture
def store(db):
    return KeyStore(db, lease=600, ttl=3600)


@pytest.fixture
async def expired_claim(db):
    """Return a claim on tenant "ada" and key "k" whose lease has expired."""
    claim = await KeyStore(db, lease=0.001).claim("ada", "k", "f")
    await asyncio.sleep(0.02)
    return claim


class ReplyDroppingRedis:
    def __init__(self, db, drop_count):
        self.db, self.drop_count = db, drop_count

    async def eval(self, *arguments):
        reply = await self.db.eval(*arguments)
        if self.drop_count:
            self.drop_count -= 1
            raise redis.exceptions.ConnectionError("The Redis reply was dropped by the test.")
        return reply


async def test_claim_succeeds_for_exactly_one_concurrent_caller(store):
    claims = [store.claim("ada", "k", "f") for _ in range(10)]
    results = await asyncio.gather(*claims, return_exceptions=True)
    assert sorted(type(result).__name__ for result in results) == ["Claim"] + ["InFlight"] * 9


@pytest.mark.parametrize("result", [b"", b"0", bytes(range(256))], ids=["empty", "zero", "binary"])
async def test_claim_returns_exact_stored_bytes(store, result):
    assert await store.complete(await store.claim("ada", "k", "f"), result) == result
    assert await store.claim("ada", "k", "f") == result


async def test_claim_rejects_different_fingerprint_in_every_state(store, expired_claim):
    async def assert_rejected():
        with pytest.raises(KeyReused):
            await store.claim("ada", "k", "other")

    await assert_rejected()
    claim = await store.claim("ada", "k", "f")
    await assert_rejected()
    await store.complete(claim, b"done")
    await assert_rejected()


async def test_tenant_and_key_pairs_never_collide(store):
    pairs = [("a:b", "c"), ("a", "b:c"), ("a%3Ab", "c"), ("ab", "c"), ("a", "bc"), ("é", "c")]
    claims = [await store.claim(tenant, key, "f") for tenant, key in pairs]
    assert len({claim.downstream_key for claim in claims}) == len(pairs)


async def test_record_always_has_ttl(store, db):
    claim = await store.claim("ada", "k", "f")
    assert 3000 < await db.ttl(claim.record) <= 3600
    await db.expire(claim.record, 100)
    await store.complete(claim, b"done")
    assert 3000 < await db.ttl(claim.record) <= 3600


async def test_claim_takes_over_expired_lease_with_same_downstream_key(store, expired_claim):
    claim = await store.claim("ada", "k", "f")
    assert (expired_claim.attempt, claim.attempt) == (1, 2)
    assert claim.downstream_key == expired_claim.downstream_key


async def test_superseded_claim_cannot_renew_release_or_complete(store, expired_claim):
    claim = await store.claim("ada", "k", "f")
    assert not await store.renew(expired_claim)
    await store.release(expired_claim)
    with pytest.raises(InFlight):
        await store.complete(expired_claim, b"old")
    assert await store.complete(claim, b"new") == b"new"
    assert await store.complete(expired_claim, b"old") == b"new"


async def test_complete_accepts_expired_claim_without_takeover(store, expired_claim):
    await store.complete(expired_claim, b"late")
    assert await store.claim("ada", "k", "f") == b"late"


async def test_renew_keeps_key_in_flight(store, expired_claim):
    assert await store.renew(expired_claim)
    with pytest.raises(InFlight):
        await store.claim("ada", "k", "f")


async def test_release_allows_any_fingerprint(store):
    await store.release(await store.claim("ada", "k", "f"))
    assert (await store.claim("ada", "k", "other")).attempt == 1


async def test_release_after_takeover_keeps_fingerprint_and_attempt_count(store, expired_claim):
    await store.release(await store.claim("ada", "k", "f"))
    with pytest.raises(KeyReused):
        await store.claim("ada", "k", "other")
    assert (await store.claim("ada", "k", "f")).attempt == 3


async def test_stored_result_cannot_be_released_or_replaced(store):
    claim = await store.claim("ada", "k", "f")
    await store.complete(claim, b"first")
    await store.release(claim)
    assert await store.complete(claim, b"second") == b"first"


async def test_complete_stores_result_if_record_was_deleted(store, db):
    claim = await store.claim("ada", "k", "f")
    await db.delete(claim.record)
    await store.complete(claim, b"done")
    assert await store.claim("ada", "k", "f") == b"done"


async def test_claim_and_complete_succeed_after_lost_reply(db):
    client = ReplyDroppingRedis(db, drop_count=1)
    store = KeyStore(client)
    claim = await store.claim("ada", "k", "f")
    assert isinstance(claim, Claim) and claim.attempt == 1
    client.drop_count = 1
    assert await store.complete(claim, b"done") == b"done"


async def test_claim_raises_after_third_lost_reply(db):
    with pytest.raises(redis.exceptions.ConnectionError):
        await KeyStore(ReplyDroppingRedis(db, drop_count=3)).claim("ada", "k", "f")


async def test_claim_reads_documented_record_format(store, db):
    record = {"format": 1, "fingerprint": "f", "owner": "x", "until": 0, "attempt": 1}
    await db.hset("idempotency:ada:a%2Fb", mapping={**record, "result": "ZG9uZQ=="})
    assert await store.claim("ada", "a/b", "f") == b"done"


async def test_claim_rejects_newer_format_without_modifying_record(store, db):
    await db.hset("idempotency:ada:k", "format", 2)
    with pytest.raises(redis.exceptions.DataError, match="record format 2"):
        await store.claim("ada", "k", "f")
    assert await db.hlen("idempotency:ada:k") == 1


@pytest.mark.parametrize(("lease", "ttl"), [(0, 1), (2, 1), (1, math.inf), (math.nan, 1)])
def test_key_store_rejects_invalid_lease_and_ttl(lease, ttl):
    with pytest.raises(ValueError, match="lease <= ttl"):
        KeyStore(None, lease=lease, ttl=ttl)


async def test_claim_rejects_different_credentials_in_every_state(store, db):
    async def assert_rejected():
        with pytest.raises(KeyReused, match="different credentials"):
            await store.claim("", "k", "f", credentials="grace")

    await KeyStore(db, lease=0.001).claim("", "k", "f", credentials="ada")
    await asyncio.sleep(0.02)
    await assert_rejected()
    claim = await store.claim("", "k", "f", credentials="ada")
    await assert_rejected()
    await store.complete(claim, b"done")
    await assert_rejected()


async def test_takeover_binds_record_without_credentials_to_new_owner(store, expired_claim):
    await store.complete(await store.claim("ada", "k", "f", credentials="first"), b"done")
    with pytest.raises(KeyReused):
        await store.claim("ada", "k", "f", credentials="second")
