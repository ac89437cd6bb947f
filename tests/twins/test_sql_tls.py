"""A URL asks as much of the server's certificate through greenpool as through psycopg."""

import psycopg
import pytest
import trustme

import greenpool
from tools.postgres import TlsPostgres


@pytest.fixture(scope="module")
def server():
    with TlsPostgres() as server:
        yield server


def outcome(connect):
    try:
        with connect() as connection:
            return "encrypted" if connection.pgconn.ssl_in_use else "clear"
    except psycopg.OperationalError as error:
        return "untrusted" if "certificate" in str(error) else error


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("ssl=true&sslmode=verify-full&sslrootcert={stranger}", "untrusted"),
        ("ssl=true&sslmode=verify-ca&sslrootcert={stranger}", "untrusted"),
        ("sslmode=disable&ssl=true&sslmode=verify-full&sslrootcert={stranger}", "untrusted"),
        ("ssl=true&sslmode=verify-full&sslrootcert={authority}", "encrypted"),
        ("sslmode=disable&ssl=true", "encrypted"),
        ("ssl=true&sslmode=disable", "clear"),
        ("ssl=true&sslmode=verify-full", "untrusted"),
    ],
)
def test_the_last_word_on_tls_holds(server, tmp_path, monkeypatch, query, expected):
    trustme.CA().cert_pem.write_to_path(stranger := tmp_path / "stranger.pem")
    monkeypatch.setenv("HOME", str(tmp_path))  # no ~/.postgresql/root.crt
    url = f"{server.url}?{query.format(stranger=stranger, authority=server.authority_file)}"
    assert outcome(lambda: psycopg.connect(url)) == outcome(greenpool.get_pool(url).lease) == expected
