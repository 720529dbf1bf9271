"""A loopback TCP proxy that can cut connections, and drop or delay what passes through."""

import selectors
import socket
import threading
import time
from collections import deque
from contextlib import suppress

from .processes import free_port


class Proxy:
    """It runs in a thread, so that it goes on while the event loop under test is blocked."""

    def __init__(self, target_port):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.delay = 0.0  # added to every reply
        self.down = False  # new connections are closed at once
        self.silent = False  # everything is swallowed
        self.replies_dropped = 0
        self._target = ("127.0.0.1", target_port)
        self._drop_after = []
        self._doomed = set()
        self._peers, self._clients, self._delayed = {}, set(), deque()
        self._lock = threading.RLock()
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._selector = selectors.SelectSelector()  # the one with microsecond timeouts
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._open = True
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._open = False
        self._thread.join()
        self.cut()
        self._listener.close()

    def cut(self):
        with self._lock:
            for client in list(self._clients):
                self._close(client)

    def go_down(self):
        self.down = True
        self.cut()

    def come_back(self):
        if self.silent:
            self.cut()  # streams with a hole in them are of no use
        self.down = self.silent = False

    def drop_reply_to(self, text):
        """The next request that contains `text` reaches the server, and its reply is lost."""
        self._drop_after.append(text.encode())

    def _run(self):
        while self._open:
            wait = max(self._delayed[0][0] - time.monotonic(), 0) if self._delayed else 0.02
            try:
                ready = self._selector.select(min(wait, 0.02))
            except OSError, ValueError:  # a socket was cut meanwhile
                continue
            with self._lock:
                for key, _ in ready:
                    if key.fileobj is self._listener:
                        self._accept()
                    elif key.fileobj in self._peers:
                        self._forward(key.fileobj)
                while self._delayed and self._delayed[0][0] <= time.monotonic():
                    self._send(*self._delayed.popleft()[1:])

    def _accept(self):
        client, _ = self._listener.accept()
        try:
            if self.down:
                raise ConnectionRefusedError
            server = socket.create_connection(self._target)
        except OSError:
            client.close()
            return
        self._peers |= {client: server, server: client}
        self._clients.add(client)
        for each in (client, server):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            each.settimeout(5)
            self._selector.register(each, selectors.EVENT_READ)

    def _forward(self, source):
        data, peer = b"", self._peers[source]
        with suppress(OSError):
            data = source.recv(1 << 18)
        if not data or source in self._doomed:
            self.replies_dropped += bool(data)
            self._close(source)
        elif self.silent:
            pass
        elif source in self._clients:
            if self._drop_after and self._drop_after[0] in data:
                self._drop_after.pop(0)
                self._doomed.add(peer)
            self._send(peer, data)
        else:
            self._delayed.append((time.monotonic() + self.delay, peer, data))

    def _send(self, peer, data):
        try:
            peer.sendall(data)
        except OSError:
            self._close(peer)

    def _close(self, one):
        if one in self._peers:
            for each in (one, self._peers[one]):
                del self._peers[each]
                self._clients.discard(each)
                self._doomed.discard(each)
                self._selector.unregister(each)
                each.close()
