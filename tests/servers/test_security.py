import os
import shutil

import pymongo
import pytest
import trustme
from pymongo.encryption import Algorithm, ClientEncryption
from pymongo.encryption_options import AutoEncryptionOpts
from pymongo.errors import OperationFailure, ServerSelectionTimeoutError

import greenpool
from greenpool import MongoClient, get_pool
from greenpool.drivers.mongo import server_pool
from tests.mongo.support import connection_id
from tests.support import Holding, Task, eventually, run_all
from tools.load import Connects, Load


def who(client):
    return client.admin.command("connectionStatus")["authInfo"]["authenticatedUsers"][0]["user"]


@pytest.mark.parametrize("mechanism", ["SCRAM-SHA-1", "SCRAM-SHA-256"])
def test_tls_and_scram(guarded, add_user, name, mechanism):
    options = {"tlsCAFile": guarded.ca_file, "authMechanism": mechanism, "maxPoolSize": 3}
    client = MongoClient(guarded.url, **options, **add_user(), check_after=0)
    assert run_all(20, lambda _: who(client)) == [name] * 20
    assert get_pool(client).stats().closed == 0  # TLS session tickets do not pass for a closed socket


def test_clear_reads_tls_files_again(guarded, add_user, name, tmp_path):
    trustme.CA().cert_pem.write_to_path(ca_file := str(tmp_path / "ca.pem"))
    client = MongoClient(guarded.url, tlsCAFile=ca_file, serverSelectionTimeoutMS=1000, **add_user())
    with pytest.raises(ServerSelectionTimeoutError, match="CERTIFICATE_VERIFY_FAILED"):
        who(client)
    shutil.copy(guarded.ca_file, ca_file)
    get_pool(client).clear()
    with pymongo.timeout(20):
        assert who(client) == name


def test_a_wrong_password_fails_with_pymongos_error_and_no_storm(guarded, add_user):
    wrong = add_user() | {"password": "wrong"}
    client = MongoClient(guarded.url, event_listeners=[connects := Connects()], **wrong)
    errors = [task.join().error for task in [Task(who, client) for _ in range(200)]]
    assert {(type(error), error.code) for error in errors} == {(OperationFailure, 18)}
    assert connects.count <= 4


def test_one_keys_wrong_password_disturbs_no_other(guarded, add_user, name):
    user = add_user()
    good, bad = MongoClient(guarded.url, **user), MongoClient(guarded.url, **user | {"password": "wrong"})
    own, description = connection_id(good), good.topology_description
    with pytest.raises(OperationFailure):
        who(bad)
    assert good.topology_description == description
    assert connection_id(good) == own


def test_under_a_cap_no_tenant_runs_on_anothers_connection(guarded, add_user, name):
    greenpool.configure(max_connections=3)
    users = [add_user(f"{name}_{number}", f"password {number}") for number in range(8)]
    seen = run_all(32, lambda number: {who(MongoClient(guarded.url, **users[number % 8])) for _ in range(10)})
    assert seen == [{users[number % 8]["username"]} for number in range(32)]


class Vault:
    def __init__(self, username, *passwords):
        self.username, self.passwords, self.asked = username, list(passwords), 0

    def __call__(self):
        self.asked += 1
        password = self.passwords.pop(0) if len(self.passwords) > 1 else self.passwords[0]
        if isinstance(password, Exception):
            raise password
        return self.username, password


def test_the_password_changes_under_load(guarded, add_user, name, monkeypatch):
    monkeypatch.setattr(server_pool, "ROTATION", 0.5)
    vault = Vault(*add_user().values())
    pool = get_pool(guarded.url, credentials=vault, max_size=3)
    with Load(lambda _: who(MongoClient(guarded.url, credentials=vault, max_size=3))) as load:
        old = set(run_all(30, lambda _: connection_id(pool.client)))
        guarded.root.admin.command("updateUser", name, pwd="second")
        pool.resize(4)  # it needs a new connection, while the vault still has the old password
        asked = vault.asked
        eventually(lambda: vault.asked > asked + 1)
        vault.passwords = ["second"]
        eventually(lambda: old.isdisjoint(run_all(30, lambda _: connection_id(pool.client))))
        load.flow()
    assert load.failures == []
    assert list(greenpool.stats()) == [pool.key]


def test_the_callable_is_asked_once_for_each_connection_and_again_after_a_refusal(guarded, add_user, name):
    vault = Vault(add_user()["username"], "stale", "first")
    client = MongoClient(guarded.url, credentials=vault)
    assert (who(client), who(client), vault.asked) == (name, name, 2)
    holdings = [Holding(get_pool(client), who) for _ in range(2)]
    assert vault.asked == 3
    for holding in holdings:
        holding.finish()


def test_an_unchanged_wrong_answer_is_not_tried_again(guarded, add_user):
    vault = Vault(add_user()["username"], "wrong")
    with pytest.raises(OperationFailure):
        who(MongoClient(guarded.url, credentials=vault, event_listeners=[connects := Connects()]))
    assert (vault.asked, connects.count) == (2, 1)


def test_while_the_callable_fails_open_connections_go_on_serving(guarded, add_user, name):
    vault = Vault(*add_user().values(), sealed := LookupError("the vault is sealed"))
    client = MongoClient(guarded.url, credentials=vault)
    assert who(client) == name
    assert run_all(50, lambda _: who(client)) == [name] * 50
    assert vault.asked > 1
    get_pool(client).clear()
    with pytest.raises(LookupError, match=str(sealed)):
        who(client)


def test_the_callables_own_error_reaches_every_caller_whole(guarded, tmp_path):
    client = MongoClient(guarded.url, credentials=(tmp_path / "secret").read_text)
    errors = [task.join().error for task in [Task(who, client) for _ in range(3)]]
    assert {(type(error), error.filename) for error in errors} == {(FileNotFoundError, str(tmp_path / "secret"))}


@pytest.mark.parametrize("size", [1, None])
def test_fetching_keys_for_decryption_never_waits_on_the_callers_pool(mongo, admin, name, size):
    greenpool.configure(max_connections=1)
    kms, vault = {"local": {"key": os.urandom(96)}}, f"{name}.keys"
    with ClientEncryption(kms, vault, admin, admin.codec_options) as encryption:
        algorithm = Algorithm.AEAD_AES_256_CBC_HMAC_SHA_512_Random
        card = encryption.encrypt("4111", algorithm, encryption.create_data_key("local"))
    admin[name].cards.insert_one({"card": card})
    automatic = AutoEncryptionOpts(kms, vault, bypass_auto_encryption=True)
    client = MongoClient(mongo.url, maxPoolSize=size, auto_encryption_opts=automatic)
    assert run_all(5, lambda _: client[name].cards.find_one()["card"], timeout=20) == ["4111"] * 5
