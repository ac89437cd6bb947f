"""`patch_pymongo()` lasts for the process, so each test has one of its own."""

from tests.support import run_program


def test_clients_that_libraries_make_share_one_pool(mongo):
    run_program(
        """
        import sys

        import pymongo

        import greenpool

        Plain = pymongo.MongoClient
        earlier = Plain(sys.argv[1])
        greenpool.patch_pymongo()
        greenpool.patch_pymongo()

        from pymongo import MongoClient, mongo_client

        class Subclass(mongo_client.MongoClient[dict]):
            def __init__(self, url):
                super().__init__(host=url)

        client, special = MongoClient(sys.argv[1]), Subclass(sys.argv[1])
        assert greenpool.get_pool(client) is greenpool.get_pool(sys.argv[1]) and isinstance(client, Plain)
        assert type(special) is Subclass and greenpool.get_pool(special) is greenpool.get_pool(client)
        with special:
            used = special.admin.command("hello")["connectionId"]
        assert client.admin.command("hello")["connectionId"] == used
        assert earlier.admin.command("hello")["connectionId"] != used
        earlier.close()
        greenpool.close_all()
        """,
        mongo.url,
    )


def test_the_package_alone_patches_nothing():
    run_program(
        """
        import pymongo.mongo_client

        import greenpool

        assert greenpool.MongoClient is not pymongo.MongoClient is pymongo.mongo_client.MongoClient
        """
    )
