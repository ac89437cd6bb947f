"""A PyMongo and Celery application as it is before anybody has heard of greenpool."""

import os

from celery import Celery
from gridfs import GridFS
from pymongo import ASCENDING, ReturnDocument, UpdateOne

from pymongo import MongoClient  # isort: skip
from pymongo.errors import DuplicateKeyError

app = Celery("bank", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])

client = MongoClient(os.environ["MONGODB_URI"], tz_aware=True, maxPoolSize=10, w="majority", appname=os.environ["NAME"])
db = client[os.environ["NAME"]]
db.accounts.create_index([("owner", ASCENDING)], unique=True)


@app.task(name="open_account")
def open_account(owner):
    try:
        db.accounts.insert_one({"owner": owner, "balance": 100})
    except DuplicateKeyError:
        return "taken"
    return "opened"


@app.task(name="transfer")
def transfer(payer, payee, amount):
    def move(session):
        moves = [UpdateOne({"owner": payer}, {"$inc": {"balance": -amount}})]
        moves.append(UpdateOne({"owner": payee}, {"$inc": {"balance": amount}}))
        return db.accounts.bulk_write(moves, session=session).modified_count

    with client.start_session() as session:
        return session.with_transaction(move)


@app.task(name="next_number")
def next_number():
    # Plenty of tasks make a client of their own, and close it.
    with MongoClient(os.environ["MONGODB_URI"], maxPoolSize=10, appname=os.environ["NAME"]) as own:
        counters = own[db.name].counters
        step = {"$inc": {"n": 1}}
        return counters.find_one_and_update({"_id": 1}, step, upsert=True, return_document=ReturnDocument.AFTER)["n"]


@app.task(name="statement")
def statement():
    text = "".join(f"{each['owner']} {each['balance']}\n" for each in db.accounts.find(batch_size=2).sort("owner"))
    files = GridFS(db)
    return files.get(files.put(text.encode())).read().decode()
