"""libpq's options and variables have the same effect through greenpool as through psycopg."""

import os
from urllib.parse import quote

import psycopg
import psycopg_pool
import pytest
from psycopg import pq

import greenpool
from tests.support import Task, lease_once
from tools.servers import HOST

SESSION = "SELECT current_user, current_database(), current_setting('application_name'), current_setting('work_mem')"
# A value other than the default for each of libpq's options that does not choose the server or the login.
VALUES = {
    "application_name": "it's a \\ name",
    "channel_binding": "require",
    "client_encoding": "LATIN1",
    "dbname": "template1",
    "fallback_application_name": "fallback",
    "gssdelegation": "1",
    "gssencmode": "require",
    "gsslib": "gssapi",
    "keepalives": "0",
    "keepalives_count": "3",
    "keepalives_idle": "7",
    "keepalives_interval": "7",
    "krbsrvname": "other",
    "load_balance_hosts": "random",
    "max_protocol_version": "latest",
    "min_protocol_version": "3.0",
    "options": "-c work_mem=7MB",
    "replication": "database",
    "require_auth": "scram-sha-256",
    "ssl_max_protocol_version": "TLSv1.3",
    "ssl_min_protocol_version": "TLSv1.3",
    "sslcertmode": "require",
    "sslcompression": "1",
    "sslmode": "require",
    "sslnegotiation": "direct",
    "sslsni": "0",
    "target_session_attrs": "standby",
    "tcp_user_timeout": "9000",
}
OPTIONS = {
    option.keyword.decode(): option.envvar and option.envvar.decode()
    for option in pq.Conninfo.get_defaults()
    if option.keyword not in (b"host", b"hostaddr", b"port", b"user", b"connect_timeout")
}


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)


@pytest.fixture
def role(postgres_admin, name):
    postgres_admin.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'hunter2'")
    return name


def outcome(connect):
    try:
        with connect() as connection:
            connection.autocommit = True
            session = psycopg.ClientCursor(connection).execute(SESSION).fetchone()
            return session, connection.info.encoding, connection.info.get_parameters(), connection.info.password
    except psycopg.OperationalError as error:
        return str(error).rpartition(": ")[2].strip()


def same_outcome(conninfo, **options):
    theirs = outcome(lambda: psycopg.connect(conninfo, **options))
    assert outcome(greenpool.get_pool(conninfo, **options).lease) == theirs
    return theirs


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_has_its_effect_in_each_place(postgres, monkeypatch, tmp_path, option):
    value = VALUES.get(option, str(tmp_path / "absent"))
    usual = same_outcome(postgres.url)
    assert same_outcome(postgres.url, **{option: value}) != usual
    same_outcome(f"{postgres.url}?{option}={quote(value)}")
    same_outcome(psycopg.conninfo.make_conninfo(postgres.url, **{option: value}))
    if OPTIONS[option]:
        monkeypatch.setenv(OPTIONS[option], value)
        same_outcome(f"postgresql://postgres@{postgres.address}")


@pytest.mark.parametrize(
    ("query", "options", "refused"),
    [
        ("requiressl=1", {}, True),
        ("requiressl=0", {}, False),
        ("requiressl=1&sslmode=disable", {}, False),
        ("sslmode=disable", {"requiressl": 1}, True),
    ],
)
def test_requiressl_is_an_old_spelling_of_sslmode(postgres, query, options, refused):
    assert ("SSL was required" in same_outcome(f"{postgres.url}?{query}", **options)) == refused


def test_a_pool_asked_for_after_the_environment_changed_reaches_the_new_database(postgres, monkeypatch):
    for name, value in {"PGHOST": HOST, "PGPORT": str(postgres.port), "PGUSER": "postgres"}.items():
        monkeypatch.setenv(name, value)
    for database in ("postgres", "template1", "postgres"):
        monkeypatch.setenv("PGDATABASE", database)
        assert same_outcome("postgresql://")[0][1] == database


@pytest.mark.parametrize("source", ["PGPASSWORD", "PGPASSFILE", "PGSERVICEFILE"])
def test_a_password_can_come_from_outside(postgres, role, monkeypatch, tmp_path, source):
    file = tmp_path / "secrets"
    file.write_text("[shop]\npassword=hunter2\ndbname=postgres\n" if "SERVICE" in source else "*:*:*:*:hunter2\n")
    file.chmod(0o600)
    monkeypatch.setenv(source, "hunter2" if source == "PGPASSWORD" else str(file))
    monkeypatch.setenv("PGDATABASE", "template1")  # a service outranks it
    session, *_ = same_outcome(f"postgresql://{role}@{postgres.address}{'?service=shop' * ('SERVICE' in source)}")
    assert session[:2] == (role, "postgres" if "SERVICE" in source else "template1")


def test_a_failed_connect_says_that_it_needs_a_password(postgres, role):
    url = f"postgresql://{role}@{postgres.address}/postgres"
    for connect in (psycopg.connect, lambda url: lease_once(greenpool.get_pool(url))):
        with pytest.raises(psycopg.OperationalError) as caught:
            connect(url)
        assert caught.value.pgconn.needs_password


def test_a_callable_password_is_asked_for_each_connection(postgres, role):
    url, asked = f"postgresql://{role}@{postgres.address}/postgres", []

    def password():
        asked.append(True)
        return "hunter2"

    theirs = psycopg_pool.ConnectionPool(url, min_size=2, kwargs=lambda: {"password": password()}, open=False)
    with theirs:
        theirs.wait()
    assert len(asked) == 2
    greenpool.get_pool(url, min_size=2, password=password).wait_ready()
    assert len(asked) == 4


@pytest.mark.parametrize("given", ["in the URL", "by PGCONNECT_TIMEOUT"])
def test_each_host_gets_the_connect_timeout(postgres, silent_port, monkeypatch, given):
    url = f"postgresql://postgres@{HOST}:{silent_port},{postgres.address}/postgres"
    if given == "in the URL":
        url += "?connect_timeout=2"
    else:
        monkeypatch.setenv("PGCONNECT_TIMEOUT", "2")
    ours = Task(lease_once, greenpool.get_pool(url, acquire_timeout=9))  # by default a host of two gets 10 s
    with psycopg.connect(url) as theirs:
        assert theirs.info.port == ours.result().info.port == postgres.port


@pytest.mark.parametrize("query", ["pgbouncer=true&connection_limit=1", "supa=base-pooler.x", "schema=public"])
def test_harmless_options_of_other_tools_get_a_warning(postgres, caplog, query):
    assert greenpool.get_pool(f"{postgres.url}?{query}") is greenpool.get_pool(postgres.url)
    assert [query.partition("=")[0] in message for message in caplog.messages] == [True]
