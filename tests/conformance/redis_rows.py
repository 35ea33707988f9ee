"""Redis conformance cases, called rows. A row is an async function that takes a client and returns
the results to compare.

No row depends on the machine's speed: rows set idle times with XCLAIM, and wait for keys to expire.
"""

import asyncio
import shlex
from contextlib import suppress
from functools import partial

from redis import VERSION
from redis.exceptions import RedisError

FAR_FUTURE = 4_000_000_000
"""A Unix timestamp, in seconds, that no test run reaches."""


async def capture_reply(command):
    """Await `command` and return its reply, or the error's class and code, such as NOGROUP."""
    try:
        return await command
    except RedisError as error:
        class_name = type(error).__name__
        code = str(error).partition(" ")[0]
        return f"{class_name} {code}" if code.isupper() else class_name


async def run_commands(redis, commands):
    """Run `commands`, in redis-cli syntax and separated by `;`, and return their replies."""
    parsed_commands = [shlex.split(line) for line in commands.split(";") if line.strip()]
    return [await capture_reply(redis.execute_command(*args)) for args in parsed_commands]


def make_command_row(commands):
    return partial(run_commands, commands=commands)


def make_lua_row(script, *args, follow_up=""):
    """Return a row that evaluates `script` with key `k`, and then runs the `follow_up` commands."""

    async def run_row(redis):
        reply = await capture_reply(redis.eval(script, 1, "k", *args))
        return reply, await run_commands(redis, follow_up)

    return run_row


def make_cjson_row(text):
    """Return a row that decodes the JSON `text` with cjson and encodes it again."""
    return make_lua_row("return cjson.encode(cjson.decode(ARGV[1]))", text)


def make_watch_row(setup, concurrent):
    """Return a row that reports whether a transaction that watches `k` commits.

    The `setup` commands run before WATCH. The `concurrent` commands run on another connection,
    between WATCH and MULTI.
    """

    async def run_row(redis):
        await run_commands(redis, setup)
        async with redis.pipeline() as transaction:
            await transaction.watch("k")
            await run_commands(redis, concurrent)
            transaction.multi()
            return await capture_reply(transaction.set("done", 1).execute())

    return run_row


def make_pending_row(commands, entry_count=3):
    """Return a row that delivers entries 1-0, 2-0, ... to consumer `ada`, then runs `commands`.

    The row returns the replies and the entries that are still pending.
    """

    async def run_row(redis):
        for number in range(1, entry_count + 1):
            await run_commands(redis, f"XADD s {number}-0 n {number}")
        await run_commands(redis, "XGROUP CREATE s g 0; XREADGROUP GROUP g ada STREAMS s >")
        replies = await run_commands(redis, commands)
        pending_entries = [
            (
                entry["message_id"],
                entry["consumer"],
                entry["times_delivered"],
                "idle" if entry["time_since_delivered"] >= 600_000 else "fresh",
            )
            for entry in await redis.xpending_range("s", "g", "-", "+", 100)
        ]
        return replies, pending_entries

    return run_row


def format_idle_claim(*entry_numbers):
    """Return an XCLAIM command that sets the idle time of the given entries to 900 s."""
    entry_ids = " ".join(f"{number}-0" for number in entry_numbers)
    return f"XCLAIM s g ada 0 {entry_ids} IDLE 900000 JUSTID;"


async def wait_until_expired(redis, key):
    while await redis.exists(key):
        await asyncio.sleep(0.02)


async def wait_until_blocked(redis, client_count=1):
    while (await redis.info("clients"))["blocked_clients"] != client_count:
        await asyncio.sleep(0.01)


def make_fifo_row(setup, read_template, write_template):
    """Return a row that blocks six readers in order, writes six times, and returns their replies.

    `{}` in a template is replaced by the number of the reader or of the write.
    """

    async def run_row(redis):
        await run_commands(redis, setup)
        readers = []
        for number in range(1, 7):
            readers.append(asyncio.ensure_future(run_commands(redis, read_template.format(number))))
            await wait_until_blocked(redis, number)
        for number in range(1, 7):
            await run_commands(redis, write_template.format(number))
            await wait_until_blocked(redis, 6 - number)
        return await asyncio.gather(*readers)

    return run_row


def make_watch_expiry_row(poll_key):
    """Return a row in which a watched key expires. With `poll_key`, it polls the key meanwhile."""

    async def run_row(redis):
        for ttl_ms in (100, 1000, 10_000):
            await redis.set("k", 1, px=ttl_ms)
            async with redis.pipeline() as transaction:
                await transaction.watch("k")
                if not await transaction.exists("k"):
                    continue  # On a slow machine the key can expire before WATCH.
                if poll_key:
                    await wait_until_expired(redis, "k")
                else:
                    await asyncio.sleep(ttl_ms / 1000 + 0.01)
                transaction.multi()
                return await capture_reply(transaction.set("done", 1).execute())

    return run_row


async def watch_after_expiry(redis):
    await redis.set("k", 1, px=1)
    await asyncio.sleep(0.02)
    return await make_watch_row("", "")(redis)


async def read_expired_keys(redis):
    await run_commands(
        redis, "SET k 1 PX 30; HSET h a 1; PEXPIRE h 30; XADD s 1-0 a 1; PEXPIRE s 30"
    )
    await asyncio.sleep(0.05)
    return await run_commands(redis, "GET k; TTL k; SET k 2 NX; HGETALL h; XLEN s; KEYS *")


def make_pipeline_row(commands, **options):
    """Return a row that runs `commands` in a pipeline, and then reads the keys `a` and `b`."""

    async def run_row(redis):
        async with redis.pipeline(**options) as pipeline:
            for command in commands.split(";"):
                pipeline.execute_command(*command.split())
            return await capture_reply(pipeline.execute()), await redis.mget("a", "b")

    return run_row


def make_blocked_read_row(setup, blocking_read, concurrent, follow_up="", *, cancel_read=False):
    """Return a row that runs the `concurrent` commands while `blocking_read` is blocked.

    With `cancel_read`, the read is cancelled first. The row returns the replies to the read and
    to the `follow_up` commands.
    """

    async def run_row(redis):
        await run_commands(redis, setup)
        reader = asyncio.ensure_future(run_commands(redis, blocking_read))
        await wait_until_blocked(redis)
        if cancel_read:
            await asyncio.sleep(0.01)
            reader.cancel()
            await wait_until_blocked(redis, 0)
        await run_commands(redis, concurrent)
        read_replies = "cancelled"
        with suppress(asyncio.CancelledError):
            read_replies = await reader
        return read_replies, await run_commands(redis, follow_up)

    return run_row


async def claim_with_nx_get(redis):
    return [
        await redis.set("k", owner, nx=True, get=True, ex=600) for owner in ("ada", "bob", "cy")
    ]


async def run_script_after_flush(redis):
    script = redis.register_script("return ARGV[1]")
    first_reply = await script(args=["a"])
    await redis.script_flush()
    return first_reply, await capture_reply(redis.evalsha(script.sha, 0)), await script(args=["b"])


async def acquire_and_lose_lock(redis):
    first, second = redis.lock("k", timeout=600), redis.lock("k", timeout=600)
    acquired = [await first.acquire(blocking=False), await second.acquire(blocking=False)]
    await first.extend(600)
    await redis.delete("k")
    return acquired, await capture_reply(first.release())


async def publish_around_subscribe(redis):
    async with redis.pubsub() as subscription:
        early_receiver_count = await redis.publish("news", "early")
        await subscription.subscribe("news")
        await subscription.get_message(timeout=30)
        return (
            early_receiver_count,
            await redis.publish("news", "late"),
            await subscription.get_message(timeout=30),
        )


async def read_info(redis):
    await run_commands(redis, "SET a 1; SET b 1 EX 600")
    info = await redis.info()
    names = ["redis_mode", "role", "loading", "aof_enabled", "maxmemory_policy", "cluster_enabled"]
    return (
        [info[name] for name in names],
        int(info["redis_version"].partition(".")[0]) >= 7,
        (info["db0"]["keys"], info["db0"]["expires"]),
        ["role" in await redis.info(section) for section in ("REPLICATION", "server", "all")],
        await redis.info("nonsense"),
    )


CREATE_GROUP = "XGROUP CREATE s g 0 MKSTREAM"
BLOCKING_GROUP_READ = "XREADGROUP GROUP g ada BLOCK 0 STREAMS s >"

ROWS = {
    "a list's blocked readers are served in FIFO order": make_fifo_row(
        "DEL q", "BLPOP q 30", "RPUSH q job{}"
    ),
    "a group's blocked readers are served in FIFO order": make_fifo_row(
        "XGROUP CREATE s g 0 MKSTREAM",
        "XREADGROUP GROUP g c{} COUNT 1 BLOCK 30000 STREAMS s >",
        "XADD s {}-0 a b",
    ),
    # Strings, expiry and errors
    "SET with NX, XX and GET": make_command_row(
        "SET k 1 XX; SET k 1 NX; SET k 2 NX; SET k 3 XX; GETDEL k; SETNX k 4; MSETNX k 5 j 5; GET j"
    ),
    "a claim with NX GET": claim_with_nx_get,
    "which writes keep an expiry": make_command_row(
        f"SET k 1 EXAT {FAR_FUTURE}; INCR k; APPEND k 0; EXPIRETIME k; SET k 2 KEEPTTL;"
        "EXPIRETIME k; RENAME k j; EXPIRETIME j; GETSET j 1; TTL j"
    ),
    "a plain SET erases an expiry": make_command_row("SET k 1 EX 600; SET k 2; TTL k"),
    "EXPIRE with a condition": make_command_row(
        f"SET k 1; EXPIREAT k {FAR_FUTURE} XX; EXPIREAT k {FAR_FUTURE} GT;"
        f"EXPIREAT k {FAR_FUTURE} LT; EXPIREAT k {FAR_FUTURE + 1} NX;"
        f"EXPIREAT k {FAR_FUTURE + 2} GT; EXPIRETIME k; PERSIST k; TTL k"
    ),
    "an expiry that is past or invalid": make_command_row(
        "SET k 1; EXPIRE k 0; EXISTS k; SET k 1; EXPIRE k -5; EXISTS k; SET k 1 EX 0;"
        "SET k 1 PX -1; SET k 1 EX 1.5; SET k 1 EXAT 1; EXISTS k"
    ),
    "a hash's expiry ends with its last field": make_command_row(
        f"HSET k a 1; EXPIREAT k {FAR_FUTURE}; HSET k b 1; HINCRBY k a 1; EXPIRETIME k; HDEL k a b;"
        "HSET k a 1; TTL k"
    ),
    "an emptied stream keeps its expiry and its last id": make_command_row(
        f"XADD k 1-1 a 1; EXPIREAT k {FAR_FUTURE}; XADD k 2-1 a 1; XDEL k 1-1 2-1; EXISTS k;"
        "EXPIRETIME k; XADD k 1-1 a 1"
    ),
    "keys expire": read_expired_keys,
    "a wrong type": make_command_row(
        "HSET k a 1; GET k; INCR k; LPUSH k 1; XADD k * a 1; SET k 1 GET"
    ),
    "integers": make_command_row(
        "SET k 9223372036854775807; INCR k; SET k 1.0; INCR k; SET k ' 1'; INCR k; INCRBY j 1.5;"
        "INCRBYFLOAT j 0.5; DECRBY i 3"
    ),
    "an unknown or malformed command": make_command_row("GETT k; GET; SET k 1 NOPE"),
    "lists, sets and sorted sets": make_command_row(
        "RPUSH l a b c; LMOVE l m LEFT RIGHT; LREM l 0 b; LRANGE l 0 -1; SADD s a a; SISMEMBER s a;"
        "ZADD z 1 a 2 b; ZADD z GT CH 0 a; ZRANGEBYSCORE z (1 +inf; ZREMRANGEBYSCORE z 0 1; ZCARD z"
    ),
    "INFO": read_info,
    "redis-py's lock": acquire_and_lose_lock,
    "publish and subscribe": publish_around_subscribe,
    # Transactions
    "MULTI does not roll back": make_pipeline_row("SET a x; INCR a; SET b 1"),
    "MULTI rejects a malformed command": make_pipeline_row("SET a 1; GET; SET b 1"),
    "a pipeline continues after an error": make_pipeline_row(
        "SET a x; INCR a; SET b 1", transaction=False
    ),
    "a blocking read in MULTI does not block": make_pipeline_row("BLPOP l 0; SET a 1"),
    "WATCH: the key expires": make_watch_expiry_row(poll_key=False),
    "WATCH: the key expires, and is polled": make_watch_expiry_row(poll_key=True),
    "WATCH: the key had expired before": watch_after_expiry,
    **{
        f"WATCH: {concurrent or 'nothing'}, after {setup or 'nothing'}": make_watch_row(
            setup, concurrent
        )
        for setup, concurrent_commands in {
            "": ["DEL k", "SET k 1; DEL k", "SET k 1 XX", "EXPIRE k 9", "LPOP k", "HDEL k a"],
            "SET k 1": ["SET k 1", "SET k 2 NX", "DEL k", "EXPIRE k 600", "GETEX k EX 600"],
            "SET k 0": ["GETEX k", "PERSIST k", "INCRBY k 0", "FLUSHDB", "LPUSH k 1"],
            "SET k 1 EX 600": ["", "PERSIST k", "EXPIRE k 900 NX"],
            "HSET k a 1": ["HSET k a 1", "HSETNX k a 2", "HDEL k b"],
            "SADD k a": ["SADD k a", "SADD k b", "SREM k b", "SREM k a"],
            "ZADD k 1 a": ["ZADD k 1 a", "ZADD k 2 a", "ZREM k b", "ZREMRANGEBYSCORE k 5 6"],
            "RPUSH k a": ["LREM k 0 b", "LTRIM k 0 -1"],
            "XADD k 1-1 a 1": ["XADD k * a 1", "XTRIM k MAXLEN 0", "XTRIM k MAXLEN 5"],
            "XADD k 1-1 a 1; XGROUP CREATE k g 0": [
                "XREADGROUP GROUP g w STREAMS k >; XACK k g 1-1",
                "XREADGROUP GROUP g w STREAMS k >; XAUTOCLAIM k g v 0 0",
            ],
        }.items()
        for concurrent in concurrent_commands
    },
    # Streams
    "entry IDs must increase": make_command_row(
        "XADD s 5-1 a 1; XADD s 5-1 a 1; XADD s 5-* a 1; XADD t 0 a 1"
    ),
    "an approximate trim leaves a short stream": make_pending_row("XTRIM s MAXLEN ~ 1; XLEN s"),
    "existing and missing groups": make_command_row(
        f"XGROUP CREATE s g 0; {CREATE_GROUP}; {CREATE_GROUP};"
        "XREADGROUP GROUP h w STREAMS s >; XACK s h 1-1;"
        "XAUTOCLAIM s h w 0 0; XAUTOCLAIM t g w 0 0; XPENDING s h; XCLAIM s h w 0 1-1"
    ),
    "XACK twice": make_pending_row("XACK s g 1-0; XACK s g 1-0"),
    "XACK of a trimmed entry": make_pending_row("XTRIM s MAXLEN 0; XACK s g 1-0"),
    "a deleted consumer's pending entries are removed": make_pending_row(
        "XGROUP DELCONSUMER s g ada"
    ),
    "rereading is a new delivery": make_pending_row(
        format_idle_claim(1, 3) + "XREADGROUP GROUP g ada STREAMS s 1"
    ),
    "rereading with a count": make_pending_row(
        format_idle_claim(1, 2) + "XREADGROUP GROUP g ada COUNT 1 STREAMS s 0"
    ),
    "rereading excludes other consumers' entries": make_pending_row(
        "XREADGROUP GROUP g bob STREAMS s 0"
    ),
    "rereading a deleted entry": make_pending_row(
        format_idle_claim(1) + "XDEL s 1-0; XREADGROUP GROUP g ada COUNT 1 STREAMS s 0"
    ),
    "XCLAIM": make_pending_row(format_idle_claim(1) + "XCLAIM s g bob 600000 1-0 2-0"),
    "XCLAIM with JUSTID": make_pending_row(format_idle_claim(1) + "XCLAIM s g bob 0 1-0 JUSTID"),
    "XCLAIM of an acknowledged entry": make_pending_row("XACK s g 1-0; XCLAIM s g bob 0 1-0"),
    "XCLAIM of a deleted entry": make_pending_row("XDEL s 1-0; XCLAIM s g bob 0 1-0"),
    "XAUTOCLAIM of all entries": make_pending_row("XAUTOCLAIM s g bob 0 0-0"),
    "XAUTOCLAIM with no idle entry": make_pending_row("XAUTOCLAIM s g bob 600000 0-0"),
    "XAUTOCLAIM with JUSTID": make_pending_row("XAUTOCLAIM s g bob 0 0-0 JUSTID"),
    "XAUTOCLAIM's cursor": make_pending_row("XAUTOCLAIM s g bob 0 0-0 COUNT 1"),
    "XAUTOCLAIM's cursor need not be idle": make_pending_row(
        format_idle_claim(1, 3) + "XAUTOCLAIM s g bob 600000 0 COUNT 1"
    ),
    "XAUTOCLAIM's start": make_pending_row(
        "XAUTOCLAIM s g bob 0 (1-0 COUNT 1; XAUTOCLAIM s g cy 0 - COUNT 1; XAUTOCLAIM s g di 0 3"
    ),
    "XAUTOCLAIM's count": make_pending_row(
        "XAUTOCLAIM s g bob 0 0 COUNT 0; XAUTOCLAIM s g b 0 0 COUNT -1"
    ),
    "XAUTOCLAIM of a deleted entry": make_pending_row("XDEL s 1-0; XAUTOCLAIM s g bob 0 0 COUNT 2"),
    "XAUTOCLAIM of a deleted entry that is not idle": make_pending_row(
        "XDEL s 2-0; XAUTOCLAIM s g bob 600000 0"
    ),
    **{
        f"XAUTOCLAIM of {count}, with entry {idle_entry} of {entry_count} idle": make_pending_row(
            format_idle_claim(idle_entry) + f"XAUTOCLAIM s g bob 600000 0 COUNT {count}",
            entry_count,
        )
        for count, idle_entry, entry_count in [
            (1, 10, 10),
            (1, 10, 12),
            (1, 11, 12),
            (2, 20, 22),
            (2, 21, 22),
        ]
    },
    # Blocking reads
    "a blocking read times out": make_command_row(
        f"BLPOP l 0.01; {CREATE_GROUP}; XREADGROUP GROUP g w BLOCK 10 STREAMS s >;"
        "XREAD BLOCK 10 STREAMS s $"
    ),
    "a blocked pop is served": make_blocked_read_row(
        "", "BLPOP l 0", "RPUSH l a b", "LRANGE l 0 -1"
    ),
    "a blocked move is served": make_blocked_read_row(
        "", "BLMOVE l m LEFT RIGHT 0", "RPUSH l a b", "LRANGE l 0 -1; LRANGE m 0 -1"
    ),
    "BLMOVE with a non-empty, empty or wrong-type source": make_command_row(
        "RPUSH l a b; BLMOVE l l LEFT RIGHT 0; BLMOVE l m RIGHT LEFT 0; LRANGE l 0 -1;"
        "BLMOVE e m LEFT LEFT 0.01; SET s 1; BLMOVE s m LEFT LEFT 0; LRANGE m 0 -1"
    ),
    "a blocked consumer is served": make_blocked_read_row(
        CREATE_GROUP, BLOCKING_GROUP_READ, "XADD s 1-0 a 1", "XPENDING s g"
    ),
    "a cancelled BLPOP removes no element": make_blocked_read_row(
        "", "BLPOP l 0", "RPUSH l a", "LRANGE l 0 -1", cancel_read=True
    ),
    "a cancelled XREADGROUP receives no entry": make_blocked_read_row(
        CREATE_GROUP, BLOCKING_GROUP_READ, "XADD s 1-0 a 1", "XPENDING s g", cancel_read=True
    ),
    # Lua
    "a script does not roll back": make_lua_row(
        "redis.call('SET', KEYS[1], 'a') redis.call('INCR', KEYS[1])", follow_up="GET k"
    ),
    "a registered script is loaded again": run_script_after_flush,
    **{
        f"Lua: {script}": make_lua_row(script, follow_up="TYPE k")
        for script in [
            "redis.call('SET', KEYS[1], 5000000000000000) return redis.call('GET', KEYS[1])",
            "redis.call('SET', KEYS[1], 1767258000123) return redis.call('GET', KEYS[1])",
            "redis.call('SET', KEYS[1], 0.1) return redis.call('GET', KEYS[1])",
            "return {tostring(176725800012345678), tostring(10 / 2), 3.99, -3.99}",
            "return {1, nil, 3}",
            "return {false, true}",
            "return {tostring(redis.call('GET', KEYS[1])), type(redis.call('HMGET', 'h', 'a')[1])}",
            "return {type(redis.call('SET', 'j', 1, 'NX')), type(redis.call('SET', 'j', 1, 'NX'))}",
            "return {redis.call('TYPE', KEYS[1]).ok, type(redis.call('TIME')[1])}",
            "redis.call('HSET', KEYS[1], 'a', 1) return redis.call('HGETALL', KEYS[1])",
            "redis.call('ZADD', KEYS[1], 1.5, 'a') return type(redis.call('ZSCORE', KEYS[1], 'a'))",
            "return type(redis.call('INCRBYFLOAT', KEYS[1], 1.5))",
            "return redis.call('SET', KEYS[1], true)",
            "return redis.call('SET', KEYS[1], nil)",
            "return redis.call('SET', KEYS[1], 1, 'EX', 1.5)",
            "return redis.call('BLPOP', KEYS[1], 0)",
            "return redis.call('GETT', KEYS[1])",
            "local t = {} for i = 1, 9000 do t[i] = i end return #{unpack(t)}",
            "x = 1 return x",
            "function f() return 1 end return f()",
            "return tostring(misspelt)",
            "return io.read",
            "return require",
            "return python",
            "return os.time()",
            "return table.unpack({1})",
            "return 7 // 2",
            "return redis.sha1hex('a')",
            "return redis.replicate_commands()",
            "#!lua\nreturn 1",
            "return type(redis.pcall('INCR', KEYS[1], 1).err)",
            "redis.call('HSET', 'k', 'a', 1) return redis.pcall('GET', 'k').err:sub(1, 9)",
            "return redis.pcall('INCR', KEYS[1], 1)",
            "local ok, why = pcall(redis.call, 'INCR') return {tostring(ok), type(why)}",
            "return redis.error_reply('TAKEN by another')",
            "return redis.status_reply('FINE')",
            "error('no')",
            "return cjson.encode({a = 1})",
            "return cjson.encode({a = false})",
            "return cjson.encode({[1] = 'a', [3] = 'c'})",
            "return cjson.encode({[1] = 'a', [30] = 'c'})",
            "return cjson.encode({[1.5] = 'a'})",
            "return cjson.encode({0 / 0})",
            "return cjson.encode({type})",
            "return cjson.encode(nil)",
            "return cjson.encode('x/y é\\n\\1\\127\"')",
            "return cjson.decode('{\"a\": null}').a and 'null is true'",
            "return cjson.decode('not JSON')",
            "return cjson.decode(redis.call('GET', KEYS[1]))",
            "return tostring(pcall(cjson.decode, '{'))",
        ]
    },
    **{
        f"cjson: {text}": make_cjson_row(text)
        for text in [
            '{"a": {}}',
            '{"a": []}',
            '{"a": null}',
            '[5000, -0.5, true, null, "\\u00e9", [[1]]]',
            "1767258000123456",
            "1767258000.123456",
            "100000000000000000000000",
        ]
    },
}


def make_interrupted_read_row(command):
    """Return a row that reports whether `command` makes a blocked XREADGROUP fail."""

    async def run_row(redis):
        await run_commands(redis, CREATE_GROUP)
        reader = asyncio.ensure_future(run_commands(redis, BLOCKING_GROUP_READ))
        await wait_until_blocked(redis)
        await run_commands(redis, command)
        await asyncio.wait([reader], timeout=30)
        if reader.cancel():
            return "still blocked"
        # The error's code differs between Redis versions.
        return "ResponseError" in str(reader.result())

    return run_row


async def has_memory_info(redis):
    return "used_memory" in await redis.info()


async def call_function_with_cjson(redis):
    body = "function() return cjson.encode({}) end"
    await redis.function_load(f"#!lua name=l\nredis.register_function('f', {body})", replace=True)
    return await redis.fcall("f", 0)


async def get_raw_map_type(redis):
    await run_commands(redis, CREATE_GROUP)
    return type((await redis.execute_command("XINFO", "GROUPS", "s"))[0]).__name__


async def list_pending_consumers(redis):
    await make_pending_row("XCLAIM s g zoe 0 1-0")(redis)
    return [consumer["name"] for consumer in (await redis.xpending("s", "g"))["consumers"]]


async def count_pending_after_deleted_claim(redis):
    row = make_pending_row("XDEL s 1-0; XCLAIM s g bob 600000 1-0")
    _, pending_entries = await row(redis)
    return len(pending_entries)


async def set_field_expiry(redis):
    return (await run_commands(redis, "HSET h a 1; HEXPIRE h 600 FIELDS 1 a"))[1]


ROWS |= {
    "a stream is deleted during a blocked XREADGROUP": make_interrupted_read_row("DEL s"),
    "a stream is overwritten during a blocked XREADGROUP": make_interrupted_read_row("SET s 1"),
    "a group is destroyed during a blocked XREADGROUP": make_interrupted_read_row(
        "XGROUP DESTROY s g"
    ),
    "XDEL on a watched stream": make_watch_row("XADD k 1-1 a 1", "XDEL k 1-1"),
    "XDEL of a missing entry on a watched stream": make_watch_row("XADD k 1-1 a 1", "XDEL k 2-1"),
    "XTRIM on a watched stream": make_watch_row("XADD k 1-1 a 1", "XTRIM k MAXLEN 0"),
    "XGROUP CREATE on a watched stream": make_watch_row("XADD k 1-1 a 1", "XGROUP CREATE k g 0"),
    "XCLAIM of a deleted entry that is not yet idle": count_pending_after_deleted_claim,
    "the consumers in XPENDING's summary": list_pending_consumers,
    "cjson inside FCALL": call_function_with_cjson,
}

# Known differences, keyed by their text in docs/conformance.md. Each value is the row, its result
# on Redis 7.0, and its result in the simulator.
DIFFERENCES = {
    "A newer command, such as `HEXPIRE`": (set_field_expiry, "ResponseError", [1]),
    "`INFO`'s figures, such as `used_memory`": (has_memory_info, True, False),
    "A map from a raw `execute_command`": (
        get_raw_map_type,
        "dict" if VERSION >= (8,) else "list",
        "list",
    ),
}

# Rows that Redis supports and the simulator does not. Each must end a run with no verdict.
UNSUPPORTED_ROWS = {
    "OBJECT": make_command_row("SET k 1; OBJECT REFCOUNT k"),
    "CONFIG GET": lambda redis: capture_reply(redis.config_get("appendonly")),
    "WAIT": make_command_row("WAIT 0 1"),
    "ROLE": make_pipeline_row("SET a 1; ROLE", transaction=False),
    "TOUCH": make_lua_row("return redis.pcall('TOUCH', 'k')"),
    "bit": make_lua_row("return bit.band(3, 1)"),
    "struct": make_lua_row("return #struct.pack('B', 1)"),
    "cmsgpack": make_lua_row("return pcall(function() return #cmsgpack.pack(1) end)"),
}


async def run_rows(redis, rows):
    """Run each of `rows` on a flushed database, and return the results by row name."""
    results = {}
    for name, row in rows.items():
        await redis.flushall()
        results[name] = await asyncio.wait_for(row(redis), 60)
    return results
