"""`python -m tools.serve RUNTIME MODULE:APP`: serves on the loopback PORT with that runtime's own WSGI server."""

import os
import pkgutil
import sys

from tools.runtimes import patch


def main(runtime: str, name: str) -> None:
    patch(runtime)
    app, address = pkgutil.resolve_name(name), ("127.0.0.1", int(os.environ["PORT"]))
    if runtime == "gevent":
        from gevent.pywsgi import WSGIServer

        WSGIServer(address, app, backlog=2048, log=None).serve_forever()
    else:
        import eventlet.wsgi

        eventlet.wsgi.server(
            eventlet.listen(address, backlog=2048), app, max_size=2048, log=sys.stdout, log_output=False
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
