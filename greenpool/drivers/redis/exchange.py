"""One command, or one pipeline's `execute()`, from the choice of its way to its last reply."""

from __future__ import annotations

from collections.abc import Sequence

from redis._parsers import Encoder

from greenpool.drivers.redis.commands import QUICK, Command
from greenpool.drivers.redis.connection import Tracked
from greenpool.drivers.redis.crowding import FEWEST_CALLERS
from greenpool.drivers.redis.errors import RedisPoolClosed
from greenpool.drivers.redis.lending import Lender
from greenpool.drivers.redis.pipelining import LARGEST_REQUEST, Request, Traffic, pack
from greenpool.errors import PoolError, PoolFull, PoolTimeout
from greenpool.runtime import INHERITED, current_state


class Exchange(Request):
    """It takes a connection only once it knows the command, which may instead go out with those of other greenlets.

    `Redis.parse_response` reads from it as from a connection.
    """

    lender: Lender
    _has_failed = False  # in company. Its retries go alone, or whoever caused that would fail it again.

    def __init__(self, lender: Lender, owner: object) -> None:
        self.lender = lender
        self.owner = owner  # the `ConnectionPool`
        self.connection: Tracked | None = None
        self._traffic: Traffic | None = None  # where it is counted
        self._refusal: PoolError | None = None
        self._resp2_fallback = False  # redis-py chooses its callbacks by this and the next

    @property
    def legacy_responses(self) -> bool:
        return bool(self.lender.factory.sample.legacy_responses)

    def send_stateless(self, command: Command, options: dict[str, object]) -> None:
        factory = self.lender.factory
        packed = pack(command, factory.sample.encoder) if factory.pipelining else None
        if packed is None:
            self._connect(False).front.send_command(*command, **options)
            return
        traffic = self._company() if len(packed) <= LARGEST_REQUEST and command[0] in QUICK else None
        if traffic is None or not self._ride(traffic, packed, (command,)):
            self._connect(False).send_counted(packed, 1)

    def read_response(self, disable_decoding: bool = False) -> object:
        if self.connection is not None:
            return self.connection.front.read_response(disable_decoding)
        reply = self.replies.pop()
        if isinstance(reply, Exception):
            try:
                raise reply
            finally:
                del reply  # or the error and its traceback would keep each other
        encoder = self.carrier.encoder
        return _decoded(reply, encoder) if encoder.decode_responses and not disable_decoding else reply

    def disconnect(self, *args: object, **kwargs: object) -> None:
        """redis-py calls it before each retry. The pool has had its own time limit, so its errors are final."""
        if self._refusal is not None:
            raise self._refusal from self._refusal.__cause__
        if self.connection is not None:
            self.connection.front.disconnect(*args, **kwargs)

    def finish(self) -> None:
        traffic, connection = self._traffic, self.connection
        self._traffic = self.connection = self._refusal = self.outcome = None
        if traffic is not None:
            traffic.callers -= 1
        if connection is not None:
            self.lender.release(connection)

    def _company(self) -> Traffic | None:
        """Where other commands are under way, if this one may go with them."""
        if self.connection is not None:
            return None
        self.caller = current_state()
        traffic = self.lender.traffic(self.caller)
        if self._traffic is not None:
            if self._traffic.hub.forked:  # between two attempts
                raise RedisPoolClosed(INHERITED)
        elif traffic is not None:
            self._traffic = traffic
            traffic.callers += 1
        if traffic is None or traffic.callers < FEWEST_CALLERS or self._has_failed:
            return None
        return None if traffic.callers < traffic.crowding.fewest and traffic.has_time_to_spare() else traffic

    def _ride(self, traffic: Traffic, packed: bytes, commands: Sequence[Command]) -> bool:
        self.packed, self.commands = packed, commands
        self.replies = []
        outcome = traffic.carry(self)
        if outcome is None:
            self._resp2_fallback = self.carrier.has_fallen_back
            self.replies.reverse()
        elif isinstance(outcome, Exception):
            self._has_failed = True
            if isinstance(outcome, PoolError):
                self._refusal = outcome
                self.caller.refusals += isinstance(outcome, PoolTimeout | PoolFull)
            try:
                raise outcome
            finally:
                del outcome  # or the error and its traceback would keep each other
        return outcome is None

    def _connect(self, waits: bool) -> Tracked:
        try:
            if self.connection is None:
                self.connection = self.lender.acquire(waits)
                self.connection.lender = self.owner
            self.connection.make_ready()
        except PoolError as error:
            self._refusal = error
            raise
        self._resp2_fallback = self.connection.has_fallen_back
        return self.connection


def _decoded(reply: object, encoder: Encoder) -> object:
    """As redis-py's parser would have. In the caller, so that a value which is not text fails nobody else."""
    if isinstance(reply, bytes):
        return reply.decode(encoder.encoding, encoder.encoding_errors)
    if isinstance(reply, dict):
        return {_decoded(key, encoder): _decoded(value, encoder) for key, value in reply.items()}
    if isinstance(reply, list | set):
        return type(reply)([_decoded(each, encoder) for each in reply])
    return reply
