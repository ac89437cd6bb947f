"""Starts and stops a real PostgreSQL server on a free loopback port."""

import os
import pwd
import signal
import stat
import subprocess
from pathlib import Path
from typing import Any

import trustme

from tools import programs
from tools.servers import HOST, Server

SUPERUSER = "postgres"
SETTINGS = (f"listen_addresses={HOST}", "unix_socket_directories=", "fsync=off", "shared_buffers=16MB")


def _anybody_can_reach(path: Path) -> bool:
    return all(each.stat().st_mode & stat.S_IXOTH for each in (path, *path.parents))


class Postgres(Server):
    """Its superuser needs no password; every other role does. PostgreSQL refuses root, who runs it as `nobody`."""

    def __init__(self, *arguments: str) -> None:
        super().__init__(*arguments)
        self.data = self.folder / "data"
        self._program: Path | None = None
        self._options: dict[str, Any] = {"cwd": self.folder}

    @property
    def url(self) -> str:
        return f"postgresql://{SUPERUSER}@{self.address}/postgres"

    def command(self) -> list[str]:
        settings = (f"--{setting}" for setting in SETTINGS)
        return [str(self._program), "-D", str(self.data), "-p", str(self.port), *settings]

    def launch(self) -> None:
        if self._program is None:
            self._initialise()
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen([*self.command(), *self.arguments], stdout=log, stderr=log, **self._options)

    def _initialise(self) -> None:
        self._program = Path(programs.find("postgres")).resolve()
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._options.update(user=nobody.pw_uid, group=nobody.pw_gid, extra_groups=[])
            if not _anybody_can_reach(self._program):
                self._program = self._install_within_reach()
        initdb = [self._program.with_name("initdb"), "-D", self.data, "-U", SUPERUSER, "-A", "trust"]
        finished = subprocess.run(
            [*initdb, "--no-sync", "--no-locale", "-E", "UTF8"], capture_output=True, text=True, **self._options
        )
        if finished.returncode:
            raise RuntimeError(f"initdb failed:\n{finished.stderr}")
        rules = f"host all {SUPERUSER} {HOST}/32 trust\nhost all all {HOST}/32 scram-sha-256\n"
        (self.data / "pg_hba.conf").write_text(rules)

    def _install_within_reach(self) -> Path:
        """A copy would not do: conda-forge's build has the path that it was installed to written into it."""
        prefix = self.folder / "installation"
        program = programs.find_in(prefix, "postgres")
        subprocess.run(["chmod", "-R", "a+rX", prefix], check=True)
        return Path(program)

    def _is_up(self) -> bool:
        # It listens a moment before it accepts logins.
        return super()._is_up() and "ready" in (self.data / "postmaster.pid").read_text().split()

    def stop(self, gracefully: bool = False) -> None:
        """A kill would leave its children and shared memory behind, and SIGTERM waits for every client."""
        if self.process is not None:
            self.process.send_signal(signal.SIGINT if gracefully else signal.SIGQUIT)
            self.process.wait()
            self.process = None


class TlsPostgres(Postgres):
    """It also offers TLS, with a certificate that only `authority_file` vouches for."""

    def __init__(self, *arguments: str) -> None:
        super().__init__("--ssl=on", *arguments)
        self.authority_file = self.folder / "authority.pem"

    def _initialise(self) -> None:
        super()._initialise()
        authority, owner = trustme.CA(), self.data.stat()
        authority.cert_pem.write_to_path(self.authority_file)
        issued = authority.issue_cert(HOST)
        for name, pem in (("server.crt", issued.cert_chain_pems[0]), ("server.key", issued.private_key_pem)):
            pem.write_to_path(self.data / name)
            (self.data / name).chmod(0o600)
            os.chown(self.data / name, owner.st_uid, owner.st_gid)
