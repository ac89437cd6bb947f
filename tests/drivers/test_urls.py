"""Nothing here connects."""

import pytest
from psycopg.rows import dict_row
from redis.maint_notifications import MaintNotificationsConfig

from greenpool import get_pool
from tests.support import RUNTIME, run_program


@pytest.mark.parametrize(
    ("url", "options", "other_url", "other_options"),
    [
        ("redis://cache", {}, " REDIS://Cache:6379/0 ", {}),
        ("redis://cache/2", {}, "redis://cache?db=2&", {}),
        ("redis://cache/2", {}, "redis://", {"host": "CACHE", "port": "6379", "db": "2", "password": None}),
        ("redis://:p%40ss@cache", {}, "redis://:p@ss@cache", {"password": "p@ss"}),
        ("redis://cache?max_connections=5&timeout=2", {}, "redis://cache", {"max_size": "5", "acquire_timeout": 2}),
        ("redis://cache?max_size=9", {"max_connections": 5}, "redis://cache?MAX_SIZE=5", {}),
        ("redis://cache?socket_timeout=5", {}, "redis://cache?socket_timeout=1", {"socket_timeout": 5}),
        ("redis://cache?decode_responses=False", {}, "redis://cache", {"decode_responses": False}),
        ("rediss://cache?ssl_cert_reqs=NONE", {}, "rediss://cache", {"ssl_cert_reqs": "none"}),
        ("unix:///run/a%40b.sock?db=1", {}, "unix:///run/a@b.sock", {"db": 1}),
        ("postgresql://app@db:5433/shop", {}, "POSTGRES://db?dbname=shop", {"user": "app", "port": 5433}),
        ("postgresql://db?max_size=3&autocommit=on", {}, "postgresql://db", {"max_size": 3, "autocommit": True}),
        ("postgresql://db?connect_timeout=0", {}, "postgresql://db", {"connect_timeout": None, "password": None}),
        ("postgresql://db?connect_timeout=-1", {}, "postgresql://db", {"connect_timeout": 0}),
        ("postgresql://db", {"connect_timeout": -1}, "postgresql://db", {"connect_timeout": None}),
        (
            "redis://cache",
            {"maint_notifications_config": MaintNotificationsConfig(False)},
            "redis://cache",
            {"maint_notifications_config": MaintNotificationsConfig(False)},
        ),
        ("postgresql://db?ssl=true", {}, "postgresql://db", {"sslmode": "require"}),
        ("postgresql://app@db/shop", {}, " host=db dbname = 'shop' user=app", {}),
        ("postgresql://db?connect_timeout=2", {}, "host=db connect_timeout=1", {}),
        ("postgresql://db/a%40b", {}, "postgresql://db/a@b", {}),
        ("postgresql://db?options=-c%20a%3Db+c", {}, "postgresql://db", {"options": "-c a=b+c"}),
        ("postgresql://db", {"row_factory": dict_row}, "postgresql://db/", {"row_factory": dict_row}),
    ],
)
def test_spellings_of_one_key(url, options, other_url, other_options):
    assert get_pool(url, **options) is get_pool(other_url, **other_options)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("redis://app:hunter2@cache", "redis://cache:6379/0"),
        ("rediss://[::1]:7000/3?password=hunter2", "rediss://[::1]:7000/3"),
        ("unix://:hunter2@/run/redis.sock", "unix:///run/redis.sock?db=0"),
        ("postgres://app:hunter2@a,[::1]:5433/shop%231", "postgresql://a,[::1]:5433/shop%231"),
        ("host=db password=hunter2 dbname=shop", "postgresql://db/shop"),
        ("postgresql:///shop?host=/run/pg&password=hunter2", "postgresql://%2Frun%2Fpg/shop"),
    ],
)
def test_names_hold_no_secret_but_keys_differ_by_it(url, name):
    pool, other = get_pool(url), get_pool(url.replace("hunter2", "hunter3"))
    assert pool.name == other.name == name and pool.key != other.key


@pytest.mark.parametrize(
    ("url", "options", "complaint"),
    [
        ("redis://cache?socket_timeot=1", {}, "did you mean 'socket_timeout'"),
        ("redis://cache", {"max_sise": 1}, "did you mean 'max_size'"),
        ("redis://cache?ssl=true", {}, "unknown Redis option 'ssl'"),
        ("redis://cache", {"ssl_ca_certs": "ca.pem"}, "unknown Redis option 'ssl_ca_certs'"),
        ("redis://cache/shop", {}, "number of a database"),
        ("redis://cache/1", {"db": 2}, "db is given in the URL and as a keyword"),
        ("redis://cache?socket_timeout=-1", {}, "0 or more"),
        ("redis://cache?socket_timeout=soon", {}, "bad value for socket_timeout"),
        ("rediss://cache?ssl_check_hostname=maybe", {}, "true or false"),
        ("redis://cache", {"max_size": 1, "max_connections": 2}, "are the same setting"),
        ("redis://cache", {"connection_class": dict}, "connection_class must be"),
        ("unix://redis.sock", {}, "three slashes"),
        *((f"unix://:{word}@/run/redis.sock", {}, "bad URL") for word in ("x/hunter2", "/hunter2", "x@/hunter2")),
        ("unix://:1?db=hunter2@/run/redis.sock", {}, "three slashes"),
        ("unix://", {}, "path of a socket"),
        ("postgresql://db?sslmod=require", {}, "did you mean 'sslmode'"),
        ("postgresql://db", {"row_factory": "dict"}, "must be callable"),
        ("postgresql://db", {"context": 1}, "must have adapters"),
        ("postgresql://db?autocommit=maybe", {}, "true or false"),
        ("postgresql://db", {"port": "http"}, "port must be a number"),
        ("postgresql://db", {"user": print}, "user cannot be a callable"),
        ("postgresql://app@db", {"credentials": print}, "either credentials or a user"),
        ("postgresql://db?credentials=x", {}, "credentials must be callable"),
        ("postgresql://db?password=hunter2%00&sslmode=require", {}, "NUL"),
        ("host=db password=hunter2\0 sslmode=require", {}, "NUL"),
        ("host=db sslmod=require", {}, "did you mean 'sslmode'"),
        *((f"host=db password={word}", {}, "single quotes") for word in ("x hunter2", "x hunter2=y", "'hunter2")),
        *(
            (f"postgresql://db?{option}", {}, "unknown PostgreSQL option")
            for option in ("sslaccept=strict", "sslfactory=x", "ssl=1", "schema=shop", "currentSchema=shop")
        ),
        *(
            (f"postgresql://db{path}?password={word}", {}, "bad URL")
            for path, word in (("/", "x&hunter2"), ("/", "x&hunter2=y"), ("/", "x&Hunter%32=y"), ("", "x@hunter2"))
        ),
        *((f"postgresql://app:{word}@db/shop", {}, "bad URL") for word in ("1/x?hunter2=y", "x@y?a=b&hunter2=z")),
        ("postgresql://db?max_size=many", {}, "max_size must be"),
        *(
            (f"redis://app:{word}@cache", {}, "bad URL")
            for word in ("hunter2/x", "1/hunter2", "1?hunter2", "1#hunter2", "x?hunter2=y")
        ),
        *((f"postgresql://app:{word}@db/shop", {}, "bad URL") for word in ("hunter2/x", "x@hunter2", "hunter2%")),
    ],
)
def test_bad_input_is_refused_at_once(url, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint) as caught:
        get_pool(url, **options)
    assert "hunter2" not in f"{caught.value} {caught.value.__context__}"


def test_a_runtime_without_its_patching_is_refused(redis_server, postgres):
    run_program(
        """
        import sys, greenpool
        greenpool.configure(runtime=sys.argv[1])
        for url in sys.argv[2:]:
            try:
                greenpool.get_pool(url).current()
            except greenpool.PatchError as error:
                assert "would block the hub" in str(error)
            else:
                raise AssertionError(url)
        """,
        *("gevent" if RUNTIME == "threads" else RUNTIME, redis_server.url, postgres.url),
        runtime="threads",
    )
