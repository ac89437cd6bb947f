import socket

import dns.rdata
import dns.resolver
import pytest
from pymongo.driver_info import DriverInfo
from pymongo.errors import ConfigurationError

from greenpool import MongoClient
from tests.mongo.support import server_connections, twins
from tests.support import eventually
from tools.servers import HOST

URL = "mongodb+srv://cluster.greenpool.test/?tls=false&directConnection=false"


@pytest.fixture
def records(monkeypatch, mongo):
    """A resolver of our own, which knows one cluster and never asks anybody else."""
    zone = {
        ("_mongodb._tcp.cluster.greenpool.test", "SRV"): f"0 0 {mongo.members[0].port} db.greenpool.test.",
        ("cluster.greenpool.test", "TXT"): f'"replicaSet={mongo.name}"',
    }
    asked = []

    class Answer(list):
        rrset = None

    def resolve(name, kind, **_):
        asked.append(kind)
        if (name, kind) not in zone:
            raise dns.resolver.NXDOMAIN
        return Answer([dns.rdata.from_text("IN", kind, zone[name, kind])])

    getaddrinfo = socket.getaddrinfo
    monkeypatch.setattr(dns.resolver, "resolve", resolve)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *args, **kwargs: getaddrinfo(HOST, *args, **kwargs))
    resolve.zone = zone
    return asked


def test_records_are_read_at_first_use_and_once_for_all_suffixes(records, mongo):
    clients = [MongoClient(URL, suffix=number) for number in range(3)]
    assert not records
    assert [client.admin.command("hello")["setName"] for client in clients] == [mongo.name] * 3
    assert sorted(records) == ["SRV", "TXT"]
    assert clients[0].options.replica_set_name == mongo.name


def test_an_unknown_name_is_pymongos_error_and_is_asked_again(records):
    client = MongoClient(URL.replace("cluster", "other"))
    for _ in range(2):
        records.clear()
        with pytest.raises(ConfigurationError, match="DNS"):
            client.admin.command("ping")
        assert records


def test_a_key_wakes_while_dns_is_down_and_keeps_its_metadata(records, admin, name):
    client = MongoClient(URL, appname=name, max_idle=0.05)
    if appends := hasattr(MongoClient, "append_metadata"):
        client.append_metadata(DriverInfo("library", "1"))
    client.admin.command("ping")
    eventually(lambda: server_connections(admin, name) == 0)
    dns.resolver.resolve.zone.clear()
    assert client.admin.command("ping")["ok"]
    assert client.options.pool_options.metadata["driver"]["name"].endswith("|library") == appends


@twins
def test_srv_max_hosts_limits_the_seeds(make, records, mongo):
    dns.resolver.resolve.zone["cluster.greenpool.test", "TXT"] = '"authSource=admin"'
    with make(f"{URL}&srvMaxHosts=2") as client:
        assert client.admin.command("ping")["ok"]
        assert client.topology_description.srv_max_hosts == 2
