"""Dead connections, a demoted server and new passwords, beside psycopg_pool where it has the same case."""

import contextlib
import select

import psycopg
import psycopg_pool
import pytest

import greenpool
from greenpool.drivers.postgresql import connecting
from greenpool.testing import Relay
from tests.drivers.support import pg8000_pool, run, terminate
from tests.support import Holding, Task, eventually, lease_once, queue_up, until_stats
from tools.postgres import Postgres
from tools.servers import HOST

BACKEND = "SELECT pg_backend_pid()"
NEVER = 3600  # for `check_after`, so that a slow machine does not heal the pool by its ordinary check


def fill(pool, size):
    holders = [Holding(pool) for _ in range(size)]
    for holder in holders:
        holder.finish()
    return [holder.client for holder in holders]


def kill(admin, connections):
    terminate(admin, [connection.info.backend_pid for connection in connections])
    for connection in connections:
        assert select.select([connection.fileno()], [], [], 20)[0]


def failures(block, statement, times):
    failed = 0
    for _ in range(times):
        try:
            with block() as connection:
                connection.execute(statement)
        except psycopg.DatabaseError:
            failed += 1
    return failed


@contextlib.contextmanager
def full_psycopg_pool(url, size):
    opened = []
    with psycopg_pool.ConnectionPool(url, min_size=size, configure=opened.append, open=False) as pool:
        pool.wait()
        yield pool, opened


def test_ten_connections_killed_just_after_use_fail_nobody(postgres, postgres_admin):
    with full_psycopg_pool(postgres.url, 10) as (theirs, connections):
        kill(postgres_admin, connections)
        assert failures(theirs.connection, BACKEND, 10) == 10
    ours = greenpool.get_pool(postgres.url, check_after=NEVER)
    kill(postgres_admin, fill(ours, 10))
    assert failures(ours.lease, BACKEND, 20) == 0


def test_ten_db_api_connections_killed_just_after_use_fail_nobody(postgres, postgres_admin):
    pool = pg8000_pool(postgres, check_after=NEVER)
    connections = fill(pool, 10)
    backends = [run(connection, BACKEND) for connection in connections]
    terminate(postgres_admin, backends)
    assert all(select.select([connection._usock], [], [], 20)[0] for connection in connections)
    assert not {run(connection, BACKEND) for connection in fill(pool, 10)} & set(backends)


def test_a_connection_killed_while_held_does_not_go_to_the_waiter(postgres, postgres_admin):
    pool = greenpool.get_pool(postgres.url, max_size=1, check_after=NEVER)
    with pool.lease() as connection:
        waiter = queue_up(pool, lambda pool: failures(pool.lease, BACKEND, 1))
        kill(postgres_admin, [connection])
    assert waiter.result() == 0


@pytest.mark.parametrize("then", ["current", "block"])
def test_a_current_connection_that_died_between_transactions_is_replaced(postgres, postgres_admin, table, then):
    pool = greenpool.get_pool(postgres.url, max_size=1)
    with greenpool.scope():
        for number in (1, 2):
            with pool.lease() if then == "block" and number == 2 else contextlib.nullcontext():
                pool.client.execute(f"INSERT INTO {table} VALUES ({number})")
                pool.client.commit()
            if number == 1:
                kill(postgres_admin, [pool.current()])
    assert table.rows() == [1, 2]


def test_a_current_connection_that_died_with_work_pending_fails_until_that_work_is_ended(
    postgres, postgres_admin, table
):
    pool = greenpool.get_pool(postgres.url, max_size=1)
    with greenpool.scope():
        pool.client.execute(f"INSERT INTO {table} VALUES (1)")
        kill(postgres_admin, [pool.current()])
        for _ in range(2):
            with pytest.raises(psycopg.OperationalError):
                pool.client.execute(f"INSERT INTO {table} VALUES (2)")
        with pytest.raises(psycopg.OperationalError):
            pool.client.commit()
        pool.client.execute(f"INSERT INTO {table} VALUES (3)")
        pool.client.commit()
    assert table.rows() == [3]


def test_a_current_connection_that_died_inside_transaction_is_replaced_after_it(postgres, postgres_admin, table):
    pool = greenpool.get_pool(postgres.url, autocommit=True)
    with greenpool.scope():
        with pytest.raises(psycopg.OperationalError), pool.client.transaction():
            kill(postgres_admin, [pool.current()])
            pool.client.execute(f"INSERT INTO {table} VALUES (1)")
        pool.client.execute(f"INSERT INTO {table} VALUES (2)")
    assert table.rows() == [2]


@pytest.mark.parametrize(
    "change",
    [
        "SELECT pg_advisory_lock(1)",
        "SET search_path = tenant",
        "SELECT 1; /* why */ -- and how\n set\nrole postgres",
        "SELECT set_config('app.tenant', '7', false)",
        "LISTEN news",
        "CREATE TEMPORARY TABLE orders ()",
        {"autocommit": True},
        {"isolation_level": psycopg.IsolationLevel.SERIALIZABLE},
    ],
    ids=str,
)
def test_a_current_connection_that_its_holder_has_changed_stays_dead_as_psycopgs_does(postgres, postgres_admin, change):
    pool = greenpool.get_pool(postgres.url, max_size=1)
    with greenpool.scope(), psycopg.connect(postgres.url) as plain:
        for client in (plain, pool.client):
            if isinstance(change, str):
                client.execute(change)
                client.commit()
            else:
                setattr(client, *next(iter(change.items())))
            kill(postgres_admin, [plain if client is plain else pool.current()])
            for _ in range(2):
                with pytest.raises(psycopg.OperationalError):
                    client.execute("SELECT 1")
        pool.release()
        assert run(pool.client, "SELECT 1") == 1


def test_what_needs_no_session_does_not_keep_current_from_being_replaced(postgres, postgres_admin, table):
    def prepare(connection):
        connection.execute("SET work_mem = '7MB'")

    pool = greenpool.get_pool(postgres.url, max_size=1, configure=prepare, reset=prepare)
    with pool.lease() as earlier:
        earlier.execute("LISTEN news")
    with greenpool.scope():
        for _ in range(2):
            pool.client.execute(f"SET  LOCAL work_mem = 99; UPDATE {table}\nSET n = 1; SELECT pg_advisory_xact_lock(1)")
            pool.client.commit()
            kill(postgres_admin, [pool.current()])
            assert run(pool.client, "SHOW work_mem") == "7MB"


def test_a_current_connection_is_not_replaced_in_the_middle_of_a_pipeline(postgres, postgres_admin, table):
    pool = greenpool.get_pool(postgres.url)
    with greenpool.scope(), pytest.raises(psycopg.OperationalError), pool.client.pipeline():
        pool.client.execute(f"INSERT INTO {table} VALUES (1)")
        kill(postgres_admin, [pool.current()])
        with pytest.raises(psycopg.OperationalError):
            pool.client.execute("SELECT 1").fetchone()
        pool.client.execute(f"INSERT INTO {table} VALUES (2)")
        pool.client.commit()
    assert table.rows() == []


def test_a_notification_does_not_cost_current_its_connection(postgres, postgres_admin, name):
    pool = greenpool.get_pool(postgres.url, autocommit=True)
    with greenpool.scope():
        (connection := pool.current()).execute(f"LISTEN {name}")
        postgres_admin.execute(f"NOTIFY {name}, 'news'")
        assert select.select([connection.fileno()], [], [], 20)[0]
        assert [each.payload for each in pool.client.notifies(stop_after=1, timeout=5)] == ["news"]


@pytest.fixture(scope="module")
def second_server():
    with Postgres() as server:
        yield server


@pytest.fixture
def failover(postgres, second_server):
    """A URL that leads to one server, and a function that makes that one read-only and moves the URL to another."""

    def set_read_only(value):
        admin.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        admin.execute("SELECT pg_reload_conf()")
        eventually(lambda: run(admin, "SHOW default_transaction_read_only") == value)

    def demote():
        set_read_only("on")
        relay.retarget(postgres.port)

    with Relay(second_server.port) as relay, psycopg.connect(second_server.url, autocommit=True) as admin:
        yield f"postgresql://postgres@{HOST}:{relay.port}/postgres?target_session_attrs=read-write", demote
        set_read_only("off")


WRITE = "CREATE TEMPORARY TABLE scratch () ON COMMIT DROP"


def test_a_demoted_server_fails_one_write(failover):
    url, demote = failover
    ours = greenpool.get_pool(url, check_after=NEVER)
    fill(ours, 4)
    with full_psycopg_pool(url, 4) as (theirs, _):
        demote()
        assert failures(theirs.connection, WRITE, 12) == 12
    assert failures(ours.lease, WRITE, 12) == 1


def test_a_demoted_server_fails_no_write_on_connections_that_were_due_a_check(failover):
    url, demote = failover
    fill(pool := greenpool.get_pool(url, check_after=0), 4)
    demote()
    assert failures(pool.lease, WRITE, 12) == 0


def test_current_leaves_a_demoted_server_after_its_rollback(failover):
    url, demote = failover
    pool = greenpool.get_pool(url)
    with greenpool.scope():
        pool.current()
        demote()
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            pool.client.execute(WRITE)
        pool.client.rollback()
        assert pool.client.execute(WRITE).statusmessage == "CREATE TABLE"


@pytest.mark.parametrize("read_only", ["SET TRANSACTION READ ONLY", "SELECT 'by configure'"])
def test_a_write_in_a_transaction_that_chose_to_be_read_only_closes_nothing(postgres, read_only):
    def configure(connection):
        connection.execute(f"SET default_transaction_read_only = {'configure' in read_only}")

    pool = greenpool.get_pool(postgres.url, target_session_attrs="read-write", configure=configure)
    fill(pool, 2)
    assert failures(pool.lease, f"{read_only}; {WRITE}", 3) == 3
    fill(pool, 2)
    assert pool.stats().created == 2


def test_a_silent_connection_is_given_up_by_its_check(postgres):
    with Relay(postgres.port) as relay:
        pool = greenpool.get_pool(f"postgresql://postgres@{HOST}:{relay.port}/postgres", max_size=1, check_after=0)
        first = lease_once(pool)
        relay.forget()
        assert lease_once(pool, timeout=10) is not first
        eventually(lambda: first.closed)


class Vault:
    def __init__(self, admin, user):
        self.admin, self.answers, self.asked = admin, [], 0
        self.make(user)

    def make(self, user):
        self.admin.execute(f"CREATE ROLE {user} LOGIN PASSWORD 'hunter2'")
        self.answers = [(user, "hunter2")]

    def __call__(self):
        self.asked += 1
        answer = self.answers.pop(0) if self.answers[1:] else self.answers[0]
        if isinstance(answer, Exception):
            raise answer
        return answer


@pytest.fixture
def vault(postgres_admin, name):
    return Vault(postgres_admin, name)


@pytest.fixture
def vaulted(postgres, vault):
    return greenpool.get_pool(f"postgresql://{postgres.address}/postgres", credentials=vault, max_size=3)


def test_new_credentials_retire_the_older_connections(vaulted, vault, name, monkeypatch):
    monkeypatch.setattr(connecting, "ROTATION", 0)
    assert [each.info.user for each in fill(vaulted, 2)] == [name] * 2 and vault.asked == 2
    vault.make(f"{name}_next")
    assert sorted(each.info.user for each in fill(vaulted, 3)) == [name, name, f"{name}_next"]
    assert [each.info.user for each in fill(vaulted, 3)] == [f"{name}_next"] * 3


def test_a_refused_password_is_asked_for_again(vaulted, vault, name):
    vault.answers.insert(0, (name, "old"))
    assert lease_once(vaulted).info.user == name and vault.asked == 2


@pytest.mark.parametrize("fault", ["raises", "is refused"])
def test_bad_credentials_fail_nobody_while_a_connection_is_open(vaulted, vault, name, fault):
    holder = Holding(vaulted)
    vault.answers = [KeyError("sealed") if fault == "raises" else (name, "wrong")]
    waiter = Task(lease_once, vaulted)
    eventually(lambda: vault.asked > 3)
    holder.finish()
    assert waiter.result() is holder.client
    vaulted.clear()
    until_stats(vaulted, open=0)
    with pytest.raises(KeyError if fault == "raises" else psycopg.OperationalError):
        lease_once(vaulted)
