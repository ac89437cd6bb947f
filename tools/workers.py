"""Starts and stops the programs that run an application: WSGI servers, Celery workers and plain scripts."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from tools.servers import Server, is_listening

ROOT = Path(__file__).resolve().parent.parent
_AS_ROOT = "ignore:You're running the worker with superuser privileges"


class Program(Server):
    """`python ARGUMENTS`, from the repository's root. It is up once it listens on the PORT in its environment."""

    def __init__(self, *arguments: str, env: Mapping[str, object] | None = None) -> None:
        super().__init__(*arguments)
        self.env = {name: str(value) for name, value in {"PORT": self.port, **(env or {})}.items()}

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    @property
    def log(self) -> str:
        """Its standard output, and its log if it keeps one."""
        return (self.folder / "log").read_text()

    @property
    def stderr(self) -> str:
        return (self.folder / "stderr").read_text()

    def command(self) -> list[str]:
        return [sys.executable]

    def launch(self) -> None:
        with open(self.folder / "log", "ab") as log, open(self.folder / "stderr", "ab") as stderr:
            self.process = subprocess.Popen(
                [*self.command(), *self.arguments],
                cwd=ROOT,
                env={**os.environ, "TMPDIR": str(self.folder), **self.env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=stderr,
                start_new_session=True,  # so that its children can be killed with it
            )

    def is_ready(self) -> bool:
        return is_listening(self.port)

    def _is_up(self) -> bool:
        assert self.process is not None
        if self.process.poll() is not None:
            raise RuntimeError(f"{' '.join(self.arguments)} exited:\n{self.log[-3000:]}\n{self.stderr[-3000:]}")
        return self.is_ready()

    def send(self, number: signal.Signals) -> None:
        assert self.process is not None
        self.process.send_signal(number)

    def wait(self, timeout: float = 30) -> int:
        """Its exit status."""
        assert self.process is not None
        return self.process.wait(timeout)

    def stop(self, gracefully: bool = False) -> None:
        if self.process is None:
            return
        try:
            if gracefully:
                self.process.terminate()
                self.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            super().stop()


class Gunicorn(Program):
    """`Gunicorn("module:app", "--preload")`, with one gevent worker unless the arguments say otherwise."""

    def command(self) -> list[str]:
        return [
            *(sys.executable, "-m", "gunicorn", "--bind", self.address, "--worker-class", "gevent"),
            *("--error-logfile", str(self.folder / "log"), "--no-control-socket"),
        ]


class Waitress(Program):
    """`Waitress("module:app")`."""

    def command(self) -> list[str]:
        return [sys.executable, "-m", "waitress", "--listen", self.address]


class Uwsgi(Program):
    """`Uwsgi("--module", "module:app")`, in one process unless the arguments say otherwise."""

    def command(self) -> list[str]:
        program = str(Path(sys.executable).with_name("uwsgi"))
        return [program, "--http-socket", self.address, "--virtualenv", sys.prefix, "--need-app", "--disable-logging"]


class GreenServer(Program):
    """`GreenServer("gevent", "module:app")` is `gevent.pywsgi`, and with "eventlet" it is `eventlet.wsgi`."""

    def command(self) -> list[str]:
        return [sys.executable, "-m", "tools.serve"]


class CeleryWorker(Program):
    """`CeleryWorker("module", "--pool", "gevent")`. `name` is its node's name."""

    def __init__(self, app: str, *arguments: str, env: Mapping[str, object] | None = None) -> None:
        super().__init__(*arguments, env={"PYTHONWARNINGS": _AS_ROOT, **(env or {})})
        self.app = app
        self.name = f"worker{self.port}@localhost"

    def command(self) -> list[str]:
        return [
            *(sys.executable, "-m", "celery", "--app", self.app, "worker", "--hostname", self.name),
            *("--loglevel", "info", "--logfile", str(self.folder / "log")),
            *("--without-mingle", "--without-gossip", "--without-heartbeat"),
        ]

    def is_ready(self) -> bool:
        return f"{self.name} ready." in self.log
