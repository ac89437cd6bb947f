import os
import secrets
from urllib.parse import urlsplit

import mongoengine

import greenpool

SECRET_KEY = secrets.token_hex()
ALLOWED_HOSTS = ["127.0.0.1"]
INSTALLED_APPS = ["examples.shop"]
ROOT_URLCONF = "examples.shop.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["stderr"]},
}

ROLE = os.environ.get("ROLE", "shop")  # how the servers list this process's connections
postgres, redis = urlsplit(os.environ["POSTGRES_URL"]), os.environ["REDIS_URL"]

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": postgres.path[1:],
        "USER": postgres.username,
        "PASSWORD": postgres.password,
        "HOST": postgres.hostname,
        "PORT": postgres.port,
        "OPTIONS": {"application_name": ROLE},
    }
}
CACHES = {
    "default": {
        "BACKEND": "django.core.cache.backends.redis.RedisCache",
        "LOCATION": f"{redis}/1",
        "OPTIONS": {"client_name": ROLE},
    }
}
MONGODB = {"db": "shop", "host": os.environ["MONGODB_URI"], "appname": ROLE}
CELERY_BROKER_URL = f"{redis}/0"
CELERY_RESULT_BACKEND = f"{redis}/2"
CELERY_REDIS_CLIENT_NAME = ROLE

# All that greenpool changes, apart from `install(app)` in tasks.py.
GREENPOOL = os.environ.get("GREENPOOL") != "off"
if GREENPOOL:
    greenpool.configure(max_connections=50)
    DATABASES["default"]["ENGINE"] = "greenpool.adapters.django.postgresql"
    DATABASES["default"]["OPTIONS"]["pool"] = {"max_size": 30}
    CACHES["default"]["OPTIONS"]["pool_class"] = "greenpool.drivers.redis.ConnectionPool"
    MONGODB["mongo_client_class"] = greenpool.MongoClient

mongoengine.connect(**MONGODB)
