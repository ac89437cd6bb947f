"""Patches this process for a named runtime. It imports nothing that must come after patching."""

import warnings

RUNTIMES = ("gevent", "eventlet", "threads")


def patch(runtime: str) -> None:
    if runtime == "gevent":
        from gevent import monkey

        monkey.patch_all()
    elif runtime == "eventlet":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # eventlet and its resolver announce their own deprecations
            import eventlet

            eventlet.monkey_patch()
    elif runtime != "threads":
        raise SystemExit(f"the runtime must be one of {', '.join(RUNTIMES)}")
