"""For Django's test runner."""

from urllib.request import urlopen

from django.contrib.auth.models import Group
from django.db import connection
from django.test import LiveServerTestCase, TestCase, TransactionTestCase, override_settings


class RolledBack(TestCase):
    databases = frozenset({"default", "archive"})

    def test_one(self):
        Group.objects.create(name="readers")
        self.assertEqual((Group.objects.count(), Group.objects.using("archive").count()), (1, 0))

    def test_another(self):
        self.assertEqual(self.client.get("/token").json()["replies"], ["token"] * 2)
        self.test_one()

    @override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo")
    def test_with_another_time_zone(self):
        self.test_one()

    def test_in_the_test_database(self):
        with connection.cursor() as cursor:
            cursor.execute("SELECT current_database()")
            self.assertTrue(cursor.fetchone()[0].startswith("test_test_"))


class Committed(TransactionTestCase):
    databases = frozenset({"default", "replica"})

    def test_the_replica_sees_it(self):
        Group.objects.create(name="writers")
        self.assertEqual(Group.objects.using("replica").get().name, "writers")


class Live(LiveServerTestCase):
    host = "127.0.0.1"

    def test_more_requests_than_connections(self):
        for _ in range(4):
            with urlopen(f"{self.live_server_url}/token") as response:
                self.assertIn(b"token", response.read())
