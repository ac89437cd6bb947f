"""Starts and stops real servers on free loopback ports."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from tools import programs

HOST = "127.0.0.1"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def wait_until(condition: Callable[[], object], what: str, timeout: float = 60) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.02)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Server:
    """One process, with a scratch folder that goes when it stops."""

    def __init__(self, *arguments: str) -> None:
        self.arguments = arguments
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="greenpool-"))
        self.process: subprocess.Popen[bytes] | None = None

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    def command(self) -> list[str]:
        raise NotImplementedError

    def launch(self) -> None:
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen([*self.command(), *self.arguments], stdout=log, stderr=log)

    def _is_up(self) -> bool:
        assert self.process is not None
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.command()[0]} exited:\n{(self.folder / 'log').read_text()[-3000:]}")
        return is_listening(self.port)

    def start(self) -> None:
        if self.process is None:
            self.launch()
        wait_until(self._is_up, self.command()[0])

    def stop(self, gracefully: bool = False) -> None:
        if self.process is not None:
            (self.process.terminate if gracefully else self.process.kill)()
            self.process.wait()
            self.process = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)


class Mongos(Server):
    program = "mongos"

    def command(self) -> list[str]:
        return [
            *(programs.find(self.program), "--port", str(self.port), "--bind_ip", HOST, "--nounixsocket", "--quiet"),
            *("--setParameter", "enableTestCommands=1", "--setParameter", "diagnosticDataCollectionEnabled=false"),
        ]

    @property
    def url(self) -> str:
        return f"mongodb://{self.address}"

    def run(self, *command: Any, **fields: Any) -> Any:
        """One admin command, on a plain client of its own."""
        from pymongo.synchronous.mongo_client import MongoClient

        client: MongoClient[Any]
        with MongoClient(self.url, directConnection=True, serverMonitoringMode="poll") as client:
            return client.admin.command(*command, **fields)


class Mongod(Mongos):
    program = "mongod"

    def command(self) -> list[str]:
        return [*super().command(), "--dbpath", str(self.folder), "--wiredTigerCacheSizeGB", "0.25"]


class Redis(Server):
    def command(self) -> list[str]:
        return [programs.find("redis-server"), "--port", str(self.port), "--bind", HOST, "--save", ""]

    @property
    def url(self) -> str:
        return f"redis://{self.address}"


class Sentinel(Server):
    """Watches `primary` as the service "shop", with a quorum of two."""

    def __init__(self, primary: Redis, password: str = "", primary_password: str = "") -> None:
        super().__init__()
        rules = [
            f"monitor shop {HOST} {primary.port} 2",
            "down-after-milliseconds shop 2000",
            "failover-timeout shop 3000",
        ]
        rules += [f"auth-pass shop {primary_password}"] * bool(primary_password)
        lines = [f"port {self.port}", f"bind {HOST}", f'requirepass "{password}"']
        (self.folder / "conf").write_text("\n".join([*lines, *(f"sentinel {each}" for each in rules)]))

    def command(self) -> list[str]:
        return [programs.find("redis-server"), str(self.folder / "conf"), "--sentinel", "--dir", str(self.folder)]


class ReplicaSet:
    def __init__(self, size: int = 1, name: str = "rs", *arguments: str) -> None:
        self.name = name
        quick_exit = ("--setParameter", "shutdownTimeoutMillisForSignaledShutdown=0")
        self.members = [Mongod("--replSet", name, *quick_exit, *arguments) for _ in range(size)]
        self._stack = contextlib.ExitStack()

    @property
    def hosts(self) -> str:
        return ",".join(member.address for member in self.members)

    @property
    def url(self) -> str:
        return f"mongodb://{self.hosts}/?replicaSet={self.name}"

    def primary(self) -> Mongod | None:
        running = (member for member in self.members if member.process is not None)
        return next((member for member in running if member.run("hello")["isWritablePrimary"]), None)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            for member in self.members:
                stack.push(member)
                member.launch()
            for member in self.members:
                member.start()
            config = {
                "_id": self.name,
                "members": [{"_id": number, "host": each.address} for number, each in enumerate(self.members)],
                "settings": {"electionTimeoutMillis": 2000, "heartbeatIntervalMillis": 200},
            }
            self.members[0].run("replSetInitiate", config)
            wait_until(self.primary, "a primary")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()


class Router(Mongos):
    def __init__(self, config: ReplicaSet) -> None:
        self.balancer_port = free_port()
        balanced = ("--setParameter", f"loadBalancerPort={self.balancer_port}")
        super().__init__("--configdb", f"config/{config.hosts}", *balanced)


@contextlib.contextmanager
def sharded_cluster(routers: int) -> Iterator[list[Router]]:
    """Routers in front of one server that is both the config server and the shard."""
    with ReplicaSet(1, "config", "--configsvr") as config, contextlib.ExitStack() as stack:
        started = [stack.enter_context(Router(config)) for _ in range(routers)]
        started[0].run("transitionFromDedicatedConfigServer")
        yield started
