import pytest

import greenpool


@pytest.fixture
def connect(mongo, name):
    """Makes clients that the server can tell from those of other tests."""
    return lambda **options: greenpool.MongoClient(mongo.url, appname=name, **options)
