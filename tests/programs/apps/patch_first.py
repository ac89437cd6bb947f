"""A gunicorn configuration file."""

from gevent import monkey

monkey.patch_all()
