"""Each of redis-py's options has its plain effect."""

import inspect
import ssl

import pytest
import redis
from redis.backoff import NoBackoff
from redis.cache import CacheConfig
from redis.credentials import UsernamePasswordCredentialProvider
from redis.driver_info import DriverInfo
from redis.event import AfterConnectionReleasedEvent, EventDispatcher, EventListenerInterface
from redis.maint_notifications import MaintNotificationsConfig
from redis.retry import Retry

import greenpool
from greenpool.drivers.redis import ConnectionPool, Redis
from tests.support import Task, eventually, run_all
from tests.twins.redis_support import outcome_of, twins
from tools.servers import HOST

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TLS = {
    **{
        f"ssl_{name}": name for name in ("keyfile", "certfile", "ca_certs", "ca_path", "ca_data", "password", "ciphers")
    },
    "ssl_cert_reqs": None,
    "ssl_check_hostname": False,
    "ssl_min_version": ssl.TLSVersion.TLSv1_3,
    "ssl_validate_ocsp": True,
    "ssl_validate_ocsp_stapled": True,
    "ssl_ocsp_context": "context",
    "ssl_ocsp_expected_cert": "certificate",
    "ssl_include_verify_flags": [ssl.VERIFY_X509_STRICT],
    "ssl_exclude_verify_flags": [ssl.VERIFY_X509_PARTIAL_CHAIN],
}
OPTIONS = [
    {},
    *({name: value} for name, value in TLS.items()),
    *({"ssl": True, name: value} for name, value in TLS.items()),
    {"host": "cache", "port": 7000, "db": 3, "username": "app", "password": b"secret"},
    {"unix_socket_path": "/run/redis.sock", "host": "ignored", "socket_keepalive": True, "socket_timeout": 2},
    {"socket_timeout": 1.5, "socket_read_size": 1024},
    {"socket_timeout": None, "socket_connect_timeout": None},
    {"socket_timeout": 9, "socket_connect_timeout": None},
    {"socket_connect_timeout": 60},
    {"socket_keepalive": False, "socket_keepalive_options": None},
    {"socket_keepalive_options": {4: 60}},
    {"encoding": "latin-1", "encoding_errors": "replace", "decode_responses": True},
    {"retry": None},
    {"retry": None, "retry_on_timeout": True},
    {"retry": Retry(NoBackoff(), 2), "retry_on_error": [redis.BusyLoadingError]},
    {"health_check_interval": 30, "client_name": "shop"},
    {"lib_name": "library", "lib_version": "1"},
    {"driver_info": DriverInfo().add_upstream_driver("shop", "1.0")},
    {"driver_info": None},
    {"redis_connect_func": print},
    {"credential_provider": UsernamePasswordCredentialProvider("app", "secret")},
    {"protocol": 2, "legacy_responses": False},
    {"protocol": "3", "maint_notifications_config": MaintNotificationsConfig(relaxed_timeout=3)},
    {"maint_notifications_config": MaintNotificationsConfig(enabled=False)},
    {"metadata_resolver": None, "oss_cluster_maint_notifications_handler": None},
]
# These have tests of their own, since their effect is not on a connection.
ELSEWHERE = {
    "connection_pool",
    "max_connections",
    "single_connection_client",
    "cache",
    "cache_config",
    "event_dispatcher",
}


def described(connection):
    """All that it was set up with, apart from the objects that each connection makes for itself."""
    state = vars(connection) | {name: getattr(connection.encoder, name) for name in connection.encoder.__slots__}
    state["maintenance"] = getattr(connection.maint_notifications_config, "__dict__", None)
    own = ("dispatcher", "_parser", "_packer", "encoder", "_handler", "registry", "_config")
    return type(connection), {name: value for name, value in state.items() if not name.endswith(own)}


def test_no_option_is_left_out():
    assert set(inspect.signature(redis.Redis).parameters) == ELSEWHERE.union(*OPTIONS)


def test_each_option_of_the_constructor_reaches_the_connection():
    for options in OPTIONS:
        theirs, ours = (described(kind(**options).connection_pool.make_connection()) for kind in (redis.Redis, Redis))
        assert ours == theirs, options


@pytest.mark.parametrize(
    "url, options",
    [
        ("redis://app:p%40ss@cache:7000/2?socket_timeout=1.5&health_check_interval=9&protocol=2", {}),
        ("redis://cache/2?socket_timeout=1", {"db": 0, "socket_timeout": 9, "host": "other", "client_name": "shop"}),
        ("redis://cache?retry_on_timeout=yes&socket_keepalive=no&socket_read_size=512&legacy_responses=0", {}),
        ("redis://cache?retry_on_error=TimeoutError&client_name=a+b&encoding=ascii", {}),
        ("rediss://cache?ssl_cert_reqs=none&ssl_min_version=772&ssl_exclude_verify_flags=VERIFY_X509_STRICT", {}),
        ("redis://cache", {"connection_class": redis.SSLConnection, "ssl_ca_certs": "ca.pem"}),
        ("unix://:secret@/run/redis.sock?db=1", {}),
    ],
)
def test_each_part_of_a_url_reaches_the_connection(url, options):
    twins(lambda from_url: described(from_url(url, **options).connection_pool.make_connection()))


def test_the_size_is_redis_pys_and_a_blocking_pools_options_are_taken():
    assert twins(lambda from_url: from_url("redis://cache").connection_pool.max_connections) == 100
    assert twins(lambda from_url: from_url("redis://?max_connections=7").connection_pool.max_connections) == 7
    settings = ConnectionPool(max_connections=5, timeout=2, queue_class=list).pool.settings
    assert (settings.max_size, settings.acquire_timeout) == (5, 2)


def test_set_retry_changes_that_client_alone():
    def scenario(from_url):
        changed, other = from_url("redis://cache"), from_url("redis://cache")
        changed.set_retry(Retry(NoBackoff(), 7))
        return [each.connection_pool.make_connection().retry.get_retries() for each in (changed, other)]

    assert twins(scenario) == [7, 0]


def test_the_client_side_cache_serves_reads_and_hears_of_writes(redis_server, redis_admin, name):
    def scenario(from_url):
        client = from_url(redis_server.url, protocol=3, cache_config=CacheConfig())
        redis_admin.set(name, "first")
        before = redis_admin.info("commandstats").get("cmdstat_get", {"calls": 0})["calls"]
        read = {client.get(name) for _ in range(5)}
        asked = redis_admin.info("commandstats")["cmdstat_get"]["calls"] - before
        redis_admin.set(name, "second")
        eventually(lambda: client.get(name) == b"second")
        return read, asked, client.get_cache().size, client.pipeline().get(name).execute()

    assert twins(scenario) == ({b"first"}, 1, 1, [b"second"])


def test_a_connection_class_of_ones_own_sees_every_command(redis_server):
    class Shouting(redis.Connection):
        def send_command(self, *args, **kwargs):
            super().send_command(*(("ECHO", args[1].upper()) if args[0] == "ECHO" else args), **kwargs)

    def scenario(from_url):
        client = from_url(redis_server.url, connection_class=Shouting)
        return set(run_all(10, lambda _: client.echo("quiet")))

    assert twins(scenario) == {b"QUIET"}


def test_an_event_dispatcher_hears_of_each_release(redis_server):
    def scenario(from_url):
        heard = []

        class Listener(EventListenerInterface):
            def listen(self, event):
                heard.append(event.connection.port)

        dispatcher = EventDispatcher({AfterConnectionReleasedEvent: [Listener()]})
        from_url(redis_server.url, event_dispatcher=dispatcher).ping()
        return heard

    assert twins(scenario) == [redis_server.port]


def test_a_stated_socket_timeout_cuts_a_blocking_command_short(redis_server, name):
    outcome = twins(lambda from_url: outcome_of(from_url(redis_server.url, socket_timeout=0.05).blpop, name, 0)[0])
    assert outcome is redis.TimeoutError


@pytest.fixture
def user(redis_admin, name):
    def set_password(password):
        redis_admin.execute_command("ACL SETUSER", name, "on", "resetpass", f">{password}", "~*", "&*", "+@all")

    set_password("first")
    return set_password


def test_credentials_are_asked_for_each_new_connection(redis_server, redis_admin, name, user):
    passwords = ["first"]
    client = Redis(HOST, redis_server.port, credentials=lambda: (name, passwords.pop(0)), retry=None)
    assert client.acl_whoami() == name
    user("second")
    passwords += ["first", "second"]  # the first answer is one that has just been replaced
    redis_admin.client_kill_filter(user=name)
    assert client.acl_whoami() == name and not passwords


def test_a_subscriber_that_reconnects_asks_for_credentials_again(redis_server, redis_admin, name, user):
    login = [name, "first"]
    with Redis(HOST, redis_server.port, credentials=lambda: tuple(login)).pubsub() as news:
        news.subscribe(name)
        assert news.get_message(timeout=20)["type"] == "subscribe"
        user("second")
        login[1] = "second"
        redis_admin.client_kill_filter(user=name)
        assert news.get_message(timeout=20)["type"] == "subscribe"


@pytest.mark.parametrize(
    "credentials, error, text",
    [
        (lambda: ("default", 1), TypeError, "two strings"),
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: ("nobody", "hunter2"), redis.AuthenticationError, "invalid username-password"),
    ],
)
def test_credentials_that_fail_reach_the_caller(redis_server, credentials, error, text):
    failure = Task(greenpool.get_pool(redis_server.url, credentials=credentials).client.ping).join().error
    assert isinstance(failure, error) and text in str(failure) and "hunter2" not in repr(failure)


@pytest.mark.parametrize(
    "make, error, text",
    [
        (lambda: Redis(credentials="secret"), TypeError, "must be callable"),
        (lambda: Redis(credentials=print, password="secret"), ValueError, "cannot be given with"),
        (lambda: Redis(sockets_timeout=1), TypeError, "did you mean 'socket_timeout'"),
        (lambda: Redis("cache", host="cache"), TypeError, "as a keyword too"),
        (lambda: Redis(pipelining="maybe"), ValueError, "true or false"),
        (lambda: Redis.from_url("cache:6379"), ValueError, "must start with redis://"),
        (lambda: Redis.from_url(None), TypeError, "must be a string"),
        (lambda: Redis.from_url("redis+sentinel://one,two"), ValueError, "name the Sentinels and the service"),
        (lambda: Redis.from_url("redis+sentinel://one,,two/shop"), ValueError, "name the Sentinels and the service"),
        (lambda: Redis.from_url("redis+sentinel://one/shop/first"), ValueError, "number of a database"),
        (lambda: Redis.from_url("redis+sentinel://:a/secret@one/shop"), ValueError, "bad URL"),
        (lambda: ConnectionPool(sentinels=["one"], service_name="shop"), ValueError, r"list of \(host, port\)"),
        (lambda: greenpool.get_pool(Redis(connection_pool=redis.ConnectionPool())), TypeError, "redis-py's own"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, error, text):
    with pytest.raises(error, match=text) as caught:
        make()
    assert "secret" not in str(caught.value)
