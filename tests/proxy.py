"""A TCP proxy on loopback that can be broken."""

import contextlib
import socket
import threading
import urllib.parse


class Proxy:
    def __init__(self, url):
        self._target = urllib.parse.urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._target}", f":{self._listener.getsockname()[1]}")
        self._sockets = []
        self._silenced = set()
        self.is_open = True
        # What to do to the next COMMIT of a batch: lose the "request", lose the "reply", or lose it and "stay down".
        self.commit_fault = None
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Close every connection and refuse new ones, until `mend`."""
        self.is_open = False
        for link in self._sockets[:]:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self.is_open = True

    def silence(self):
        """Swallow the bytes of the connections that exist, without closing them."""
        self._silenced.update(self._sockets)

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        for link in (self._listener, *self._sockets):
            link.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.socket()
                if not self.is_open or server.connect_ex(("127.0.0.1", self._target)):
                    client.close()
                    server.close()
                    continue
                self._sockets += [client, server]
                state = {}
                for source, sink in ((client, server), (server, client)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(
                        target=self._pump, args=(source, sink, source is client, state), daemon=True
                    ).start()

    def _pump(self, source, sink, from_client, state):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if from_client and (b"from stdin" in data or b"ticklane_private.inserts where batch" in data):
                    state["copied"] = True
                if from_client and data.endswith(b"commit\0") and state.pop("copied", False):
                    state["fault"], self.commit_fault = self.commit_fault, None
                if state.get("fault") == "request" or (state.get("fault") and not from_client):
                    if state["fault"] == "stay down":
                        self.cut()
                    break
                if source not in self._silenced:
                    sink.sendall(data)
        for link in () if source in self._silenced else (source, sink):
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
