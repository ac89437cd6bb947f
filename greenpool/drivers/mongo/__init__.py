"""The MongoDB driver. PyMongo discovers, authenticates and speaks; greenpool counts the connections."""

from greenpool.drivers.mongo import seam

seam.verify()
