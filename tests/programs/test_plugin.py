"""A driver from another package, installed into a scratch folder."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, run_program
from tools.workers import GreenServer


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(ROOT / "examples" / "plugin", folder / "source")  # a build leaves files behind
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder / "site", source]
    subprocess.run(pip, check=True)
    return folder / "site"


def run_with(site, source, *arguments):
    return run_program(f"import sys; sys.path.append({str(site)!r})\nif True:{source}", *arguments, runtime="gevent")


def test_an_installed_plugin_pools_its_scheme(installed):
    with GreenServer("gevent", "wsgiref.simple_server:demo_app") as server:
        run_with(
            installed,
            """
            import gevent
            import greenpool

            pool = greenpool.get_pool(sys.argv[1], max_size=3)
            assert pool is greenpool.get_pool(sys.argv[1].upper() + "/", max_size="3", timeout=30)

            def fetch(number):
                with pool.lease() as connection:
                    connection.request("GET", f"/{number}")
                    assert f"PATH_INFO = '/{number}'" in connection.getresponse().read().decode()

            gevent.joinall([gevent.spawn(fetch, number) for number in range(50)], raise_error=True)
            assert (pool.stats().created, pool.stats().in_use) == (3, 0)

            with pool.lease() as unread:
                unread.request("GET", "/unread")
            with pool.lease() as connection:
                assert connection is not unread
            """,
            server.url,
        )


@pytest.mark.parametrize(("member", "owner"), [("reset", "HttpDriver"), ("parse", "HttpScheme")])
def test_a_plugin_that_breaks_its_interface_is_told_the_member(installed, tmp_path, member, owner):
    site = shutil.copytree(installed, tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__"))
    module = site / "greenpool_http.py"
    module.write_text(module.read_text().replace(f"def {member}(", "def misspelt("))
    message = run_with(
        site,
        """
        import greenpool

        try:
            greenpool.get_pool("http://127.0.0.1")
        except TypeError as error:
            print(error)
        """,
    )
    assert message.startswith(f"{owner} breaks")
    assert member in message
