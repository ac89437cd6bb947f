"""Ways to ask a real server what it sees."""

import contextlib
import threading

import pymongo
import pytest
from pymongo import monitoring
from pymongo.synchronous.mongo_client import MongoClient as PlainClient

import greenpool
from tests.support import eventually, spawn_linked

__all__ = ["PlainClient"]


def connection_id(client):
    """The server's own number for the connection that this command travels on."""
    return client.admin.command("hello")["connectionId"]


def server_connections(admin, appname):
    """How many connections the server has from clients with this `appname`, their monitors included."""
    stages = [{"$currentOp": {"idleConnections": True, "allUsers": True}}, {"$match": {"appName": appname}}]
    return len({each["connectionId"] for each in admin.admin.aggregate(stages) if "connectionId" in each})


def open_transactions(admin):
    return admin.admin.command("serverStatus")["transactions"]["currentOpen"]


@contextlib.contextmanager
def failing(admin, appname, commands, times=None, **how):
    """Have the server fail or stall these commands, for clients with this `appname`."""
    data = {"failCommands": commands, "appName": appname, **how}
    mode = {"times": times} if times else "alwaysOn"
    before = admin.admin.command("configureFailPoint", "failCommand", mode=mode, data=data)["count"]

    def entered(count=1):
        with pymongo.timeout(20):
            admin.admin.command("waitForFailPoint", "failCommand", timesEntered=before + count)

    try:
        yield entered
    finally:
        admin.admin.command("configureFailPoint", "failCommand", mode="off")


class Commands(monitoring.CommandListener):
    def __init__(self):
        self.events = []

    def started(self, event):
        self.events.append(event)

    def succeeded(self, event):
        pass

    def failed(self, event):
        pass

    def named(self, name):
        return [event for event in self.events if event.command_name == name]


def twins(test):
    """Run a test on PyMongo's client and on ours, which must meet the same assertions."""
    return pytest.mark.parametrize("make", [PlainClient, greenpool.MongoClient], ids=["pymongo", "greenpool"])(test)


def spawn_and_fail(work, how):
    """Run `work` in a greenlet that then raises or is killed. Returns what `work` did."""
    done = []

    def run():
        done.append(work())
        if how == "raise":
            raise LookupError("meant to end this greenlet")
        threading.Event().wait()

    spawned = spawn_linked(run)
    eventually(lambda: done)
    spawned.kill()
    eventually(lambda: spawned.dead)
    return done.pop()
