"""Django's backend under management commands, the test runner, Celery and uWSGI, and both adapters over a fork."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.programs.support import fetch_json
from tests.support import ROOT, run_program
from tools.workers import CeleryWorker, Uwsgi

PROJECT = "tests.programs.apps.library"


@pytest.fixture
def project(postgres, postgres_admin, name):
    for database in (name, f"{name}_archive"):
        postgres_admin.execute(f"CREATE DATABASE {database}")
    return {
        "DJANGO_SETTINGS_MODULE": f"{PROJECT}.settings",
        "POSTGRES_PORT": str(postgres.port),
        "NAME": name,
    }


def manage(project, *arguments):
    command = [sys.executable, "-m", "django", *arguments]
    finished = subprocess.run(command, cwd=ROOT, env=os.environ | project, capture_output=True, text=True, timeout=100)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout + finished.stderr


def test_migrations_and_management_commands(project):
    assert "Applying auth.0001_initial... OK" in manage(project, "migrate")
    manage(project, "shell", "-c", "from django.contrib.auth.models import Group; Group.objects.create(name='poets')")
    assert "poets" in manage(project, "dumpdata", "auth.Group")
    assert "Unapplying auth.0001_initial... OK" in manage(project, "migrate", "auth", "zero")


@pytest.mark.parametrize("processes", ["1", "2"])
def test_the_test_runner_makes_uses_and_destroys_its_databases(project, postgres_admin, name, processes):
    assert "Ran 6 tests" in manage(project, "test", f"{PROJECT}.suite", "--noinput", "--parallel", processes)
    left = postgres_admin.execute("SELECT datname FROM pg_database WHERE datname LIKE %s", [f"test_{name}%"])
    assert left.fetchall() == []


@pytest.mark.parametrize(
    ("pool", "concurrency", "options", "connections"),
    [
        ("gevent", "10", '{"pool": {"max_size": 2}}', {1, 2}),
        ("prefork", "1", "{}", {1}),
        ("prefork", "1", '{"pool": true}', range(1, 21)),  # Celery may close such a pool after each task
    ],
    ids=["gevent", "prefork", "prefork with a pool option"],
)
def test_a_connection_comes_back_at_the_end_of_each_task(project, broker, pool, concurrency, options, connections):
    tasks = [broker.send("backend") for _ in range(20)]
    env = project | {"REDIS_URL": broker.url, "OPTIONS": options}
    with CeleryWorker(f"{PROJECT}.tasks", "--pool", pool, "--concurrency", concurrency, env=env) as worker:
        assert len({broker.result(task) for task in tasks}) in connections
        assert "Traceback" not in worker.log


@pytest.mark.parametrize("mode", [[], ["--gevent", "20", "--gevent-early-monkey-patch"]], ids=["processes", "gevent"])
def test_under_uwsgi_each_request_gets_its_own_reply(project, mode):
    forking = ("--master", "--processes", "4", "--enable-threads")
    with Uwsgi(*forking, "--module", f"{PROJECT}.site:application", *mode, env=project) as server:
        workers = set()
        while len(workers) < 2:
            with ThreadPoolExecutor(16) as callers:
                answers = list(callers.map(lambda number: fetch_json(server, f"/token{number}"), range(96)))
            assert [answer["replies"] for answer in answers] == [[f"token{number}"] * 2 for number in range(96)]
            workers |= {answer["pid"] for answer in answers}


@pytest.mark.parametrize("runtime", ["gevent", "threads"])
@pytest.mark.parametrize("fork", ["os.fork", "fork_without_hooks"], ids=["with hooks", "without hooks"])
def test_a_child_neither_uses_nor_ends_its_parents_transactions(project, table, monkeypatch, runtime, fork):
    for variable, value in (project | {"NAME": "postgres"}).items():
        monkeypatch.setenv(variable, value)
    run_program(
        f"""
        import contextlib, os, traceback
        from tests.support import fork_without_hooks
        import pytest
        from django import db
        from sqlalchemy import exc
        from {PROJECT}.site import engine

        def django_backend():
            return db.connection.cursor().execute("SELECT pg_backend_pid()").fetchone()[0]

        def engine_backend():
            with engine.connect() as connection:
                return connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()

        def in_child(work):
            if not (child := {fork}()):
                try:
                    work()
                except BaseException:
                    traceback.print_exc()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        def use_new_connections():
            assert not {{django_backend(), engine_backend()}} & parents
            db.connection.close_pool()
            engine.dispose()

        def commit_djangos():
            with pytest.raises(db.Error):
                block.close()

        def query_in_djangos():
            with pytest.raises(db.Error):
                django_backend()
            block.close()

        def commit_sqlalchemys():
            with pytest.raises(exc.InvalidRequestError, match="before a fork"):
                held.commit()

        held = engine.connect()
        held.exec_driver_sql("INSERT INTO {table} VALUES (1)")
        parents = {{django_backend(), engine_backend()}}
        in_child(use_new_connections)
        with contextlib.ExitStack() as block:
            block.enter_context(db.transaction.atomic())
            db.connection.cursor().execute("INSERT INTO {table} VALUES (2)")
            for work in (commit_djangos, query_in_djangos, db.connection.close, commit_sqlalchemys, held.close):
                in_child(work)
            with engine.connect() as other:
                assert other.exec_driver_sql("SELECT count(*) FROM {table}").scalar() == 0
        held.commit()
        assert {{django_backend(), engine_backend()}} == parents
        """,
        runtime=runtime,
    )
    assert table.rows() == [1, 2]
