"""Certificates for a server on the loopback address."""

from pathlib import Path
from typing import NamedTuple

import trustme

from tools.servers import HOST


class Certificates(NamedTuple):
    ca_file: str
    server_file: str  # its key and its chain

    def mongod_arguments(self) -> tuple[str, ...]:
        """The server speaks TLS to those who ask for it."""
        files = ("--tlsCAFile", self.ca_file, "--tlsCertificateKeyFile", self.server_file)
        return ("--tlsMode", "allowTLS", "--tlsAllowConnectionsWithoutCertificates", *files)

    def redis_arguments(self, port: int) -> tuple[str, ...]:
        files = ("--tls-cert-file", self.server_file, "--tls-key-file", self.server_file)
        return ("--tls-port", str(port), "--tls-auth-clients", "no", *files)


def issue(folder: Path) -> Certificates:
    """A new authority and a certificate from it, written into `folder`."""
    authority, files = trustme.CA(), Certificates(str(folder / "ca.pem"), str(folder / "server.pem"))
    authority.cert_pem.write_to_path(files.ca_file)
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(files.server_file)
    return files
