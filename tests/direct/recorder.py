"""A proxy that keeps the commands that pass through it."""

import contextlib
import re
import socket
import struct
import threading
import zlib

import bson

from tools.servers import HOST

_COMPRESSED = 2012
_HOUSEKEEPING = {"hello", "ismaster", "endSessions"}
# What two runs cannot have in common. The name and type of each such field still count.
_VARYING = re.compile(
    rb"(\x11clusterTime\0|\x12getMore\0|\x04cursors\0.{4}\x120\0|\x11(?:afterCluster|startAtOperation)Time\0).{8}"
    rb"|(\x10maxTimeMS\0).{4}",
    re.DOTALL,
)
_SESSION = re.compile(rb"(?<=\x03lsid\0.{4}\x05id\0.{5}).{16}", re.DOTALL)


class Recorder:
    """It passes itself off as the replica set's member, so that a client which discovers the set stays with it."""

    def __init__(self, port):
        self._target = port
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.pass_on = lambda client, reply: client.sendall(reply)  # for replies, other than to housekeeping
        self._messages, self._sessions, self._sockets = [], {}, [self._listener]
        self._threads = []
        self._start(self._accept)

    def take(self):
        """The messages since the last call: whether each was compressed, and its bytes after the header."""
        taken, self._messages = self._messages, []
        return taken

    def close(self):
        for each in list(self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for each in self._sockets:
            each.close()

    def _start(self, work, *args):
        thread = threading.Thread(target=work, args=args, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection((HOST, self._target))
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += client, server
                self._start(self._serve, client, server)

    def _serve(self, client, server):
        with contextlib.suppress(OSError, EOFError):
            while True:
                request = _read(client)
                is_compressed = struct.unpack_from("<i", request, 12)[0] == _COMPRESSED
                body = zlib.decompress(request[25:]) if is_compressed else request[16:]
                name = body[10 : body.index(0, 10)].decode()
                # A cursor that is killed with no session is killed in the background, at no set time.
                is_kept = name not in _HOUSEKEEPING and (name != "killCursors" or b"lsid" in body)
                if is_kept:
                    self._messages.append((is_compressed, self._comparable(body)))
                server.sendall(request)
                if body[0] & 2:  # unacknowledged
                    continue
                if is_kept:
                    self.pass_on(client, _read(server))
                else:
                    client.sendall(_read(server).replace(b":%d\0" % self._target, b":%d\0" % self.port))
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)

    def _comparable(self, body):
        """Sessions are numbered as they appear, so that their reuse is compared too."""
        body = _SESSION.sub(lambda found: b"%16d" % self._sessions.setdefault(found[0], len(self._sessions)), body)
        return _VARYING.sub(lambda found: (found[1] or found[2]).ljust(len(found[0]), b"\0"), body)


def _read(source):
    message, size = b"", 4
    while len(message) < size:
        if not (part := source.recv(size - len(message))):
            raise EOFError
        message += part
        if len(message) >= 4:
            size = struct.unpack_from("<i", message)[0]
    return message


def command_in(message):
    body = message[1]
    return bson.decode(body[5 : 5 + struct.unpack_from("<i", body, 5)[0]])
