import fakeredis
import pytest
import redis.asyncio


@pytest.fixture(params=["fake-text", "fake-bytes", "real-text", "real-bytes"])
def redis_client(request):
    decode = request.param.endswith("text")
    if request.param.startswith("fake"):
        return fakeredis.FakeAsyncRedis(server=fakeredis.FakeServer(), decode_responses=decode)
    return redis.asyncio.from_url(request.getfixturevalue("redis_url"), decode_responses=decode)


@pytest.fixture
async def db(redis_client):
    """Provide a fakeredis or redis-server client, with and without `decode_responses`."""
    async with redis_client:
        yield redis_client
