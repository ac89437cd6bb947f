"""uWSGI forks its workers without running Python's fork hooks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.programs.support import fetch_json
from tools.postgres import Postgres
from tools.servers import Redis
from tools.workers import Uwsgi

FORKING = ("--master", "--processes", "4", "--enable-threads", "--module", "tests.programs.apps.tokens:app")
MODES = {
    "processes": [],
    "threads": ["--threads", "4"],
    "gevent": ["--gevent", "20", "--gevent-early-monkey-patch"],
    "gevent, patched after the fork": ["--gevent", "20", "--gevent-monkey-patch"],
}


@pytest.fixture(scope="module")
def urls(mongo):
    with Redis() as redis, Postgres() as postgres:
        yield {"MONGODB_URI": mongo.url, "REDIS_URL": redis.url, "POSTGRES_URL": postgres.url}


@pytest.mark.parametrize(
    ("contender", "mode"), [("plain", "processes"), ("plain", "gevent"), *(("greenpool", mode) for mode in MODES)]
)
def test_each_request_gets_its_own_reply(urls, contender, mode):
    with Uwsgi(*FORKING, *MODES[mode], env=urls | {"CONTENDER": contender}) as server:
        workers = set()
        for _ in range(10):
            with ThreadPoolExecutor(16) as callers:
                answers = list(callers.map(lambda number: fetch_json(server, f"/?token{number}"), range(96)))
            assert [set(answer["replies"]) for answer in answers] == [{f"token{number}"} for number in range(96)]
            workers |= {answer["pid"] for answer in answers}
            if len(workers) > 1:
                break
        assert len(workers) > 1
