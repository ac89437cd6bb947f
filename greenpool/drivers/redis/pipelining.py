"""Quick commands that greenlets issue in one turn of the hub go out in one write, on one connection."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import redis
from greenlet import getcurrent
from redis._parsers import Encoder

from greenpool.drivers.gathering import ALONE, PENDING, Call, Gathering, pass_turn
from greenpool.drivers.redis.commands import READS, STATELESS, Command, text_of
from greenpool.drivers.redis.connection import Tracked
from greenpool.drivers.redis.crowding import Crowding
from greenpool.drivers.redis.errors import RedisPoolClosed
from greenpool.drivers.redis.limits import Limit, ask, may_ask
from greenpool.multiplex import ConnectionQueue
from greenpool.runtime import INHERITED, GreenletState, HubContext, copy_exception, log, monotonic

LARGEST_REQUEST = 32 * 1024
_LARGEST_COPY = 128 * 1024  # above it, redis-py's separate writes cost less than joining the pieces
_MOST_BYTES = 256 * 1024
_LEAST_BYTES = _MOST_BYTES // 512
_HEAVIEST = _MOST_BYTES // 3 + 1
_SHAREABLE = (Limit.ABSENT, Limit.UNKNOWN)
_MOST_TURNS = 8  # twice what gathering takes


_NAMES = {name: b"$%d\r\n%b" % (len(text_of(name)), text_of(name).encode()) for name in {*STATELESS, "MULTI", "EXEC"}}
_LENGTHS = [b"$%d" % size for size in range(1024)]  # formatting them is much of the cost of packing


def pack(command: Command, encoder: Encoder) -> bytes | None:
    """A stateless command as redis-py would write it, with fewer calls. None leaves a large or odd one to redis-py."""
    pieces, room = [b"*%d" % len(command), _NAMES[command[0]]], _LARGEST_COPY
    for word in command[1:]:
        if type(word) is bytes:
            data = word
        elif type(word) is str:
            if len(word) > room:
                return None
            data = word.encode(encoder.encoding, encoder.encoding_errors)
        elif type(word) is int or type(word) is float:
            data = repr(word).encode()
        elif isinstance(word, str):  # such as Django's keys
            data = word.encode(encoder.encoding, encoder.encoding_errors)
        else:
            return None
        size = len(data)
        room -= size + 8
        if room < 0:
            return None
        pieces.append(_LENGTHS[size] if size < 1024 else b"$%d" % size)
        pieces.append(data)
    pieces.append(b"")
    return b"\r\n".join(pieces)


def pack_all(commands: Sequence[Command], encoder: Encoder) -> bytes | None:
    whole = bytearray()
    for command in commands:
        packed = pack(command, encoder)
        if packed is None or len(whole) + len(packed) > LARGEST_REQUEST:
            return None
        whole += packed
    return bytes(whole)


class Lends(Protocol):
    def acquire(self, waits: bool) -> Tracked: ...

    def release(self, connection: Tracked) -> None: ...

    def may_meet_cap(self) -> bool: ...

    def stop_pipelining(self, why: str) -> None: ...


class Request(Call):
    """One command, or a whole pipeline. Its outcome is `ALONE`, None, or the error that cut its replies short."""

    lender: Lends
    caller: GreenletState
    packed: bytes
    commands: Sequence[Command]
    replies: list[object]  # not decoded
    carrier: Tracked  # set with the outcome None


class Traffic:
    """The quick commands of one key in one hub. Only that hub's thread touches it."""

    limit = Limit.UNASKED  # of the server, on a connection's replies

    def __init__(self, hub: HubContext, sockets: ConnectionQueue) -> None:
        self.hub, self.sockets = hub, sockets
        self.crowding = Crowding()
        self.callers = 0  # gathered or not
        self.deliveries = 0  # how often a sender has woken its callers
        self.weight = _LEAST_BYTES  # what a call counts for: large replies are read faster a few at a time
        self.open: Batch | None = None

    def has_time_to_spare(self) -> bool:
        """Whether its callers, who are fewer than `crowding` asks for, can still go apart."""
        return not self.sockets.waiters and monotonic() < self.crowding.until

    def carry(self, request: Request) -> object:
        """Send it with the others of this turn, and return its outcome."""
        runtime, batch = self.hub.runtime, self.open
        # A signal handler or a finalizer can run in the sender itself, which must not wait for its own batch.
        if batch is None or batch.room <= 0 or batch.sender is getcurrent():
            batch = self.open = Batch(self)
        size = len(request.packed)
        batch.room -= size if size > self.weight else self.weight
        request.outcome, request.waiter = PENDING, runtime.waiter()
        try:
            batch.calls[request] = None
            if not batch.has_sender:
                self._gather(batch, request)
            while request.outcome is PENDING:
                runtime.park(request.waiter, None, False)
                if request.outcome is PENDING:
                    request.waiter = runtime.waiter()
        except BaseException:
            batch.withdraw(request)
            raise
        if self.hub.forked:
            raise RedisPoolClosed(INHERITED)
        return request.outcome

    def let_gathered_go(self) -> None:
        """Pass turns until the calls that are gathered now have asked for a connection."""
        batch = self.open
        for _ in range(_MOST_TURNS):
            if batch is not None and self.open is batch:
                pass_turn(self.hub)
        if batch is not None:
            pass_turn(self.hub)  # its sender may have told some to go alone

    def _gather(self, batch: Batch, request: Request) -> None:
        if len(batch.calls) > 1:
            batch.start_sender()
            return
        pass_turn(self.hub)
        if not batch.has_sender:
            batch.let_answered_callers_run()
        if not batch.has_sender:
            request.outcome = ALONE
            batch.withdraw(request)


class Batch(Gathering[Request]):
    def __init__(self, traffic: Traffic) -> None:
        super().__init__(traffic.hub)
        self.room = _MOST_BYTES
        self._traffic = traffic
        self._deliveries = traffic.deliveries
        self._sent = False

    def let_answered_callers_run(self) -> None:
        """Those whose replies came in this turn are ready too, but behind us. Otherwise crowds would only split."""
        if self._deliveries != self._traffic.deliveries:
            self._deliveries = self._traffic.deliveries
            pass_turn(self.hub)

    def seal(self) -> None:
        if self._traffic.open is self:
            self._traffic.open = None

    def last_word(self) -> object:
        return redis.ConnectionError("the reply was lost, and the command may have run") if self._sent else ALONE

    def serve(self) -> None:
        self.let_answered_callers_run()
        self.seal()  # so that all of its calls have waited for a connection equally long
        if not self.calls:
            return
        lender, traffic = next(iter(self.calls)).lender, self._traffic
        try:
            if lender.may_meet_cap():
                # The cap keeps a holder of other connections from deadlock only if that holder asks for itself.
                for request in [each for each in self.calls if each.caller.checkouts]:
                    self.answer(request, ALONE)
                if not self.calls:
                    return
            connection = lender.acquire(False)
            try:
                connection.make_ready()
                if traffic.limit is Limit.UNASKED:
                    self._ask_for_limit(lender, connection)
                if (limit := traffic.limit) in _SHAREABLE and not connection.dropped:
                    self._exchange(connection)
            finally:
                connection.end_sharing()
                lender.release(connection)
        except Exception as error:
            if self._sent and not isinstance(error, redis.RedisError):  # a signal handler's, and meant for one at most
                log.warning("pipelined Redis commands were cut short by %s", type(error).__name__)
                return
            may_have_overflowed = False
            if self._sent and isinstance(error, redis.ConnectionError):
                traffic.limit, may_have_overflowed = Limit.UNASKED, limit is Limit.UNKNOWN
            if may_have_overflowed:  # which would not have happened on redis-py, so no read may fail for it
                traffic.weight = _HEAVIEST
            for request in list(self.calls):
                reads_again = may_have_overflowed and all(command[0] in READS for command in request.commands)
                self.answer(request, ALONE if reads_again else copy_exception(error))
        traffic.deliveries += 1

    def _ask_for_limit(self, lender: Lends, connection: Tracked) -> None:
        traffic, limit = self._traffic, Limit.UNKNOWN
        try:
            if may_ask(connection):
                traffic.limit = Limit.ASKING
                # Only those wait for the answer who would otherwise wait for a connection.
                for request in list(self.calls)[: len(traffic.sockets.idle)]:
                    self.answer(request, ALONE)
                limit = ask(connection)
        finally:
            traffic.limit = limit
        if limit is Limit.PRESENT:
            lender.stop_pipelining("the server has maxmemory-clients, or a client-output-buffer-limit")

    def _exchange(self, connection: Tracked) -> None:
        requests = list(self.calls)  # nothing yields from here to the write, so a withdrawn call is never sent
        if not requests:
            return
        self._sent = True
        count = sum([len(each.commands) for each in requests])
        crowding = self._traffic.crowding
        sent_at = crowding.idle_time()
        connection.send_shared(b"".join([each.packed for each in requests]), count)
        read, answer, size = connection.read_shared, self.answer, 0
        for request in requests:
            if not self.calls:  # the rest have given up, so nothing would end a wait for their replies
                return
            request.carrier = connection
            if len(request.commands) == 1:
                request.replies.append(reply := read())
                if type(reply) is bytes:
                    size += len(reply)
            else:
                request.replies.extend(read() for _ in request.commands)
            if request is requests[0]:
                crowding.note_reply(len(requests), sent_at)
            answer(request, None)
        self._traffic.weight = min(max(size // len(requests), _LEAST_BYTES), _HEAVIEST)
