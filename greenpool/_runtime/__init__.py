"""Hubs and threads: the lock, plug-ins, forks, each hub's context and each greenlet's state."""
