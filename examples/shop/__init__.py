"""A Django site with PostgreSQL, MongoEngine, a Redis cache and Celery, all under one cap.

    export DJANGO_SETTINGS_MODULE=examples.shop.settings
    python -m django migrate
    celery --app examples.shop.tasks worker --pool gevent --concurrency 100
    gunicorn --worker-class gevent examples.shop.wsgi:application

It reads POSTGRES_URL, MONGODB_URI and REDIS_URL. With GREENPOOL=off it runs on the plain drivers.
"""
