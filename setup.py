from pathlib import Path

from setuptools import setup

setup(
    name="greenpool",
    version="0.1.0",
    description="A fair, keyed, greenlet-local connection pool for gevent, eventlet and Celery",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=["greenpool", "greenpool.adapters", "greenpool.drivers", "greenpool.drivers.mongo"],
    package_dir={"greenpool.adapters": "adapters"},
    package_data={"greenpool": ["py.typed"]},
    install_requires=["gevent>=24.10", "pymongo>=4.15", "zope.interface>=7"],
    extras_require={
        "celery": ["celery>=5.5"],
        "eventlet": ["eventlet>=0.40"],
        "demo": ["py-rattler"],
        "test": [
            "build",
            "celery[redis]>=5.5",
            "eventlet>=0.40",
            "flask",
            "flask-pymongo",
            "gunicorn",
            "hypothesis",
            "py-rattler",
            "pymongo[encryption]",
            "pytest",
            "pytest-timeout",
            "trustme",
        ],
        "lint": ["mypy", "mypy-zope", "ruff", "types-gevent", "types-greenlet"],
        "bench": ["dbutils", "redis", "sqlalchemy"],
    },
    entry_points={
        "greenpool.runtimes": [
            "eventlet = greenpool.adapters.eventlet:EventletRuntime",
            "gevent = greenpool.adapters.gevent:GeventRuntime",
            "threads = greenpool.adapters.threads:ThreadRuntime",
        ],
        "greenpool.drivers": [
            "mongodb = greenpool.drivers.mongo.scheme:MongoScheme",
            "mongodb+srv = greenpool.drivers.mongo.scheme:MongoScheme",
        ],
    },
    classifiers=[
        "Operating System :: POSIX",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.12",
        "Programming Language :: Python :: 3.13",
        "Typing :: Typed",
    ],
)
