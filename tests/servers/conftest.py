import pytest
import trustme

from tests.mongo.support import PlainClient
from tools.servers import HOST, Mongod

ROOT_USER = {"username": "root", "password": "root-password"}


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    """A server that wants a password, and speaks TLS to those who ask for it."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(ca_file := str(folder / "ca.pem"))
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(key_file := str(folder / "server.pem"))
    tls = ("--tlsMode", "allowTLS", "--tlsCertificateKeyFile", key_file, "--tlsCAFile", ca_file)
    with Mongod("--auth", *tls, "--tlsAllowConnectionsWithoutCertificates") as server:
        server.run("createUser", "root", pwd=ROOT_USER["password"], roles=["root"])
        with PlainClient(server.url, **ROOT_USER) as server.root:
            server.ca_file = ca_file
            yield server


@pytest.fixture
def add_user(guarded, name):
    def add(user=name, password="first"):
        guarded.root.admin.command("createUser", user, pwd=password, roles=["readWriteAnyDatabase"])
        return {"username": user, "password": password}

    return add
