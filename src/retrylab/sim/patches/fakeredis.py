"""Corrections for differences between fakeredis and Redis that could change a verdict.

They are subclass overrides, so other users of fakeredis are unaffected.
`tests/conformance/test_redis.py` compares each with a real server.
"""

from __future__ import annotations

import contextvars
import copy
import re
from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import takewhile
from typing import Any

from fakeredis._clients._async import FakeAsyncRedisConnection, FakeReader, FakeWriter
from fakeredis._clients._tcp_server import encode_reply
from fakeredis._command_args_parsing import Timeout, extract_args
from fakeredis._commands import Signature
from fakeredis._core import CommandItem, FakeServer
from fakeredis._helpers import OK, SimpleError, current_time
from fakeredis._socket import AsyncFakeSocket
from fakeredis.model import StreamEntryKey, StreamRangeTest, XStream

from retrylab.core.stores.lease_detection import find_time_offsets
from retrylab.core.stores.redis_command import split_commands
from retrylab.sim.patches import lua
from retrylab.sim.patches.thread_state import current

# Commands and subcommands that Redis 7 has and fakeredis lacks. A dotted name is a module command.
# Any other unknown command is a typo, and gets the same error as in Redis.
_REAL_COMMAND = re.compile(
    r"(acl|asking|bgrewriteaof|bitfield_ro|client|cluster|command|config|debug|eval_ro|evalsha_ro"
    r"|failover|latency|lolwut|memory|migrate|module|monitor|object|pfdebug|pfselftest|psync|quit"
    r"|readonly|readwrite|replconf|replicaof|restore-asking|role|script (debug|kill)|sentinel"
    r"|shutdown|slaveof|slowlog|sync|touch|wait|waitaof|xgroup help|xinfo help|xsetid"
    r"|\w+\.\S+)( .*)?"
)
_ENTRY_ID = re.compile(rb"\d+(-\d+)?")
_INFO = Signature("info", "info", (), (bytes,))  # type: ignore[arg-type]
_BLMOVE = Signature("blmove", "blmove", (bytes,) * 5)  # type: ignore[arg-type]


def restart_server(server: FakeServer) -> None:
    """Delete the keys, scripts and functions of `server`, and notify each of its sockets."""
    for socket in list(server.sockets):
        socket.on_server_restart()
    with server.lock:
        for database in server.dbs.values():
            database.clear()
        server.script_cache.clear()
        vars(server).pop("_lua_functions", None)


class CorrectedConnection(FakeAsyncRedisConnection):
    """An async fakeredis connection that uses `CorrectedSocket`."""

    _server: FakeServer
    _sock: CorrectedSocket | None  # type: ignore[assignment]

    async def _connect(self) -> None:
        self._sock = socket = CorrectedSocket(
            self._server, self.db, client_class=self._client_class, client_info=self._client_info
        )
        self._reader, self._writer = FakeReader(socket), FakeWriter(socket)

    def close_socket(self) -> None:
        if self._sock:
            self._sock.close_socket()
        self._sock = self._reader = self._writer = None

    async def disconnect(self, *args: Any, **kwargs: Any) -> None:
        self.close_socket()
        await super().disconnect(*args, **kwargs)


class _OrderedWaiters(dict[object, None]):
    """An insertion-ordered set of blocked clients.

    Redis serves the longest-blocked client first, but fakeredis stores them in an unordered set.
    """

    def add(self, waiter: object) -> None:
        self[waiter] = None

    def remove(self, waiter: object) -> None:
        del self[waiter]


class CorrectedSocket(AsyncFakeSocket):
    """The server side of one connection."""

    unsupported_feature: str | None = None
    drops_next_write = False
    """Whether the next write is acknowledged and then discarded."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._existing_watched_keys: list[tuple[Any, bytes]] = []
        self.on_server_restart: Callable[[], None] = lambda: None

    def __hash__(self) -> int:
        """Hash by client ID, so that the order of a set of subscribers is deterministic."""
        return int(self._client_info["id"])

    def close_socket(self) -> None:
        """Close the connection and unblock its pending read.

        fakeredis would keep serving the blocked read, which would consume an item.
        """
        with self._server.lock:
            self.kill()
            if self._blocked:
                self._unblock_reason = b"timeout"
                self._db.wake_all()

    def sendall(self, data: Any) -> None:
        """Execute the commands in `data` in an empty context, so that no client's skew applies."""
        drops_next_write = self.drops_next_write
        self.drops_next_write = False
        if not drops_next_write:
            return contextvars.Context().run(super().sendall, data)
        # Apply the write to copies, because a blocked reader holds references to the originals.
        table = self._db._dict
        originals = dict(table)
        table.update(copy.deepcopy(originals))
        self.sendall(data)
        table.clear()
        table.update(originals)
        for key, item in originals.items():
            self._db.schedule_expiry(key, item.expireat)

    def _parse_commands(self) -> Generator[None, bytes, None]:
        """Parse and execute commands, reusing the cached result of `split_commands`.

        Every write contains only complete commands.
        """
        pending_commands: deque[tuple[bytes, ...]] = deque()
        while True:
            while self._paused or not pending_commands:
                pending_commands += split_commands((yield))
            self._process_command(list(pending_commands.popleft()))

    def _blocking(self, *args: Any, **kwargs: Any) -> Any:
        waiters = self._db._change_callbacks
        if not isinstance(waiters, _OrderedWaiters):
            self._db._change_callbacks = _OrderedWaiters.fromkeys(waiters)  # type: ignore[assignment]
        # Wait in an empty context, because Redis also serves a stalled process. In the caller's
        # context, the wait would stall too.
        return contextvars.Context().run(super()._blocking, *args, **kwargs)

    def _name_to_func(self, cmd_name: str) -> Any:
        if cmd_name == "info":
            return self.info, _INFO
        if cmd_name == "blmove":
            return self._blmove, _BLMOVE
        try:
            return super()._name_to_func(cmd_name)
        except SimpleError:
            if _REAL_COMMAND.fullmatch(cmd_name):
                self.unsupported_feature = f"the command {cmd_name.upper()}"
            raise

    def _run_command(self, func: Any, sig: Signature, args: list[Any], from_script: bool) -> Any:
        table, key = self._db._dict, args[0] if args else b""
        previous_expiry = getattr(table.get(key), "expireat", None)
        try:
            result = super()._run_command(func, sig, args, from_script)
        # Redis errors are returned, not raised, so this is a failure of fakeredis.
        except Exception as error:
            self.unsupported_feature = (
                f"this use of {sig.name.upper()} ({type(error).__name__}: {error})"
            )
            return SimpleError(f"ERR {error}")
        if current.loop and not isinstance(result, SimpleError):
            deadlines = self._iter_deadlines(sig.name, args, previous_expiry)
            current.loop.deadlines.update(round(seconds, 3) for seconds in deadlines)
        return result

    def _iter_deadlines(
        self, name: str, args: list[bytes], previous_expiry: float | None
    ) -> Iterator[float]:
        """Yield the durations in seconds that the command `name` implies.

        They are the expiry that it set, its minimum idle time, and the offsets of timestamps in
        `args`.
        """
        now = self._db.time
        item = self._db._dict.get(args[0]) if args else None
        if item and item.expireat not in (None, previous_expiry):
            yield item.expireat - now
        if name in ("xclaim", "xautoclaim") or (name == "xpending" and args[3:]):
            yield float(args[3]) / 1000 if args[3].isdigit() else 0
        text = b" ".join([arg[:500] for arg in args[1:20]]).decode("latin-1")
        # A past timestamp is a deadline only in a sorted-set query by score.
        yield from map(abs if "byscore" in name else float, find_time_offsets(text, now))

    def info(self, *section_names: bytes) -> bytes:
        """Implement INFO, which libraries call at startup, with the fields that are simulated."""
        sockets = self._server.sockets
        sections: dict[str, dict[str, object]] = {
            "Server": {"redis_version": "8.0.0", "redis_mode": "standalone"},
            "Clients": {
                "connected_clients": len(sockets),
                "blocked_clients": sum(socket._blocked for socket in sockets),
            },
            "Memory": {"maxmemory": 0, "maxmemory_policy": "noeviction"},
            "Persistence": {"loading": 0, "aof_enabled": 0},
            "Replication": {"role": "master", "connected_slaves": 0},
            "Cluster": {"cluster_enabled": 0},
            "Keyspace": {
                f"db{number}": f"keys={len(db)},"
                f"expires={sum(item.expireat is not None for item in db.values())},avg_ttl=0"
                for number, db in sorted(self._server.dbs.items())
                if db
            },
        }
        names = {name.decode(errors="replace").title() for name in section_names} or {"Default"}
        blocks = []
        for title, fields in sections.items():
            if names & {title, "Default", "All", "Everything"}:
                lines = "".join(f"{name}:{value}\r\n" for name, value in fields.items())
                blocks.append(f"# {title}\r\n{lines}")
        return "\r\n".join(blocks).encode()

    # WATCH

    def watch(self, *keys: CommandItem) -> Any:
        reply = super().watch(*keys)
        self._existing_watched_keys += [(self._db, key.key) for key in keys if key.key in self._db]
        return reply

    def exec_(self, *conditions: bytes) -> Any:
        """Abort the transaction if a watched key has expired.

        fakeredis would commit for a holder whose lease has expired.
        """
        if any(key not in db for db, key in self._existing_watched_keys):
            self.notify_watch()
        return super().exec_(*conditions)

    def _clear_watches(self) -> None:
        self._existing_watched_keys = []
        super()._clear_watches()

    def sadd(self, key: CommandItem, *members: bytes) -> Any:
        """Implement SADD. Adding only existing members to `key` aborts no watching transaction."""
        return 0 if all(member in key.value for member in members) else super().sadd(key, *members)

    def _blmove(self, *args: bytes) -> Any:
        """Implement BLMOVE. fakeredis does not block on an empty list, whose key is missing."""

        def try_move_item(is_first_attempt: bool) -> Any:
            lmove, signature = self._name_to_func("lmove")
            moved = self._run_command(lmove, signature, list(args[:4]), False)
            if isinstance(moved, SimpleError) and is_first_attempt:
                raise moved
            return moved

        return self._blocking(Timeout.decode(args[4]), try_move_item)

    # Streams

    def xdel(self, key: CommandItem, *args: bytes) -> Any:
        """Implement XDEL, and abort any transaction that watches the stream `key`."""
        deleted_count = super().xdel(key, *args)
        if deleted_count:
            self._db.notify_watch(key.key)
        return deleted_count

    def xgroup_create(self, key: CommandItem, *args: bytes) -> Any:
        """Implement XGROUP CREATE. If `key` exists, no watching transaction is aborted."""
        stream_exists = key.value is not None
        reply = super().xgroup_create(key, *args)
        if stream_exists:
            key._modified = False
        return reply

    def xgroup_destroy(self, key: CommandItem, group_name: bytes) -> Any:
        """Implement XGROUP DESTROY, and fail the blocked reads of the group `group_name`."""
        self._db.wake_all()
        return super().xgroup_destroy(key, group_name)

    def xpending(self, key: CommandItem, group_name: bytes, *args: bytes) -> Any:
        """Implement XPENDING for `group_name`, sorting the summary by consumer as Redis does."""
        reply: Any = super().xpending(key, group_name, *args)
        if not args:
            reply[3].sort()
        return reply

    def xclaim(
        self,
        key: CommandItem,
        group_name: bytes,
        consumer_name: bytes,
        min_idle_ms: int,
        *args: bytes,
    ) -> Any:
        """Implement XCLAIM. Deleted entries leave the pending list regardless of `min_idle_ms`."""
        reply = super().xclaim(key, group_name, consumer_name, min_idle_ms, *args)
        entry_ids = map(StreamEntryKey.parse_str, takewhile(_ENTRY_ID.fullmatch, args))
        deleted_ids = [entry_id for entry_id in entry_ids if entry_id not in key.value]
        if deleted_ids:
            key.value.group_get(group_name).claim(0, deleted_ids, consumer_name, None, False)
        return reply

    def xautoclaim(
        self,
        key: CommandItem,
        group_name: bytes,
        consumer_name: bytes,
        min_idle_ms: int,
        start: bytes,
        *args: bytes,
    ) -> Any:
        """Implement XAUTOCLAIM, scanning at most 10 x COUNT pending entries, as Redis does.

        The caller must follow the returned cursor to reach the rest.
        """
        stream = key.value
        group = None if stream is None else stream.group_get(group_name)
        if group is None:
            return super().xautoclaim(key, group_name, consumer_name, min_idle_ms, start, *args)
        (count, justid), _ = extract_args(args, ("+count", "justid"))
        count = 100 if count is None else count
        if count < 1:
            raise SimpleError("ERR COUNT must be > 0")
        bound, now = StreamRangeTest.decode(start), current_time()
        candidates = [
            entry
            for entry in sorted(group.pel)
            if bound.value < entry or (bound.value == entry and not bound.exclusive)
        ]
        claimable, scanned_count = [], 0
        for entry in candidates[: 10 * count]:
            scanned_count += 1
            if entry not in stream or now - group.pel[entry].time_read >= min_idle_ms:
                claimable.append(entry)
                if len(claimable) == count:
                    break
        claimed, deleted = group.claim(0, claimable, consumer_name, None, False, bool(justid))
        return [
            candidates[scanned_count].encode() if scanned_count < len(candidates) else b"0-0",
            [entry.encode() if justid else stream.format_record(entry) for entry in claimed],
            [entry.encode() for entry in deleted],
        ]

    def _xreadgroup(self, consumer_name: bytes, group_params: Any, *args: Any, **kw: Any) -> Any:
        """Implement XREADGROUP for `consumer_name`, with Redis's redelivery and deletion rules.

        Rereading a pending entry resets its idle time, unless the entry was deleted. A blocked read
        fails if its stream or group is deleted.
        """
        for group, stream_name, _ in group_params:
            stream = getattr(self._db.get(stream_name), "value", None)
            if not isinstance(stream, XStream):
                return SimpleError("UNBLOCKED the stream key no longer exists")
            if stream.group_get(group.name) is not group:
                return SimpleError("NOGROUP the consumer group no longer exists")
        pending_snapshots = [
            (group, dict(group.pel)) for group, _, start in group_params if start != b">"
        ]
        reply = super()._xreadgroup(consumer_name, group_params, *args, **kw)
        for group, pending in pending_snapshots:
            for entry, previous in pending.items():
                updated = group.pel[entry]
                if updated is not previous:
                    redelivered = updated._replace(time_read=current_time())
                    group.pel[entry] = redelivered if entry in group.stream else previous
        return reply

    def _xreadgroup_reply(self, res: Any) -> Any:
        return res if isinstance(res, SimpleError) else super()._xreadgroup_reply(res)

    # Lua

    def _functions(self) -> Any:
        """Return the FCALL engine, a separate interpreter that needs the same cjson as EVAL."""
        server: Any = self._server
        if getattr(server, "_lua_functions", None) is None:
            server._lua_functions = lua.create_functions_engine(server)
        return server._lua_functions

    def eval(self, script: bytes, numkeys: int, *keys_and_args: bytes) -> Any:
        """Evaluate `script`, commenting out a Redis 7 `#!lua` line, which Lua cannot parse."""
        source = b"--" + script if script.startswith(b"#!lua") else script
        if source is not script:
            self.script_load(script)
        return super().eval(source, numkeys, *keys_and_args)

    def _get_server_runtime(self, server: Any) -> Any:
        is_new = not hasattr(server, "_lua_runtime")
        runtime = super()._get_server_runtime(server)
        if is_new:
            lua.patch_runtime(
                runtime,
                lambda text: setattr(server._lua_current_socket[0], "unsupported_feature", text),
            )
        return runtime

    def _lua_redis_pcall(self, lua_runtime: Any, *args: Any) -> Any:
        """Implement `redis.pcall`, returning errors as Lua strings.

        fakeredis returns a Python `str`, on which `err:find(...)` fails.
        """
        try:
            return self._lua_redis_call(lua_runtime, *args)
        except SimpleError as error:
            return lua_runtime.table_from({b"err": error.value.encode()})


class WireSocket(CorrectedSocket):
    """A `CorrectedSocket` that sends RESP-encoded replies. It accepts any password."""

    def __init__(self, server: FakeServer, reply: Callable[[Any, bytes], object]) -> None:
        info = {"addr": f"127.0.0.1:{50_000 + len(server.sockets)}", "name": "", "flags": "N"}
        super().__init__(server, 0, client_class=type(self), client_info=info)
        self._send_reply = reply

    def execute_commands(self, packed: bytes) -> None:
        """Execute the RESP-encoded commands in `packed`."""
        if self._killed:  # The previous process died, and another process reuses its client.
            self._killed, self._pubsub = False, 0
            self._forget_transaction()
            self._server.sockets.append(self)
        self.sendall(packed)

    def put_response(self, msg: Any) -> None:
        if not self._killed:
            encoded = encode_reply(msg, self._resp_version, nested=True)
            pushed = self._pubsub and self._resp_version == 3 and isinstance(msg, list)
            self._send_reply(msg, b">" + encoded[1:] if pushed and msg[0] != b"pong" else encoded)

    def _decode_error(self, error: SimpleError) -> Any:
        return SimpleError(" ".join(error.value.splitlines()))

    def _process_command(self, fields: list[bytes]) -> None:
        # Only managed Redis services support this.
        if fields[:2] == [b"CLIENT", b"MAINT_NOTIFICATIONS"]:
            self.put_response(SimpleError("ERR unknown subcommand 'MAINT_NOTIFICATIONS'."))
        else:
            super()._process_command(fields)

    def _auth(self, *credentials: bytes) -> Any:
        return OK

    def hello(self, *args: bytes) -> Any:
        return super().hello(*args[:1])
