"""Offer a server on this host's loopback, although its container has no network.

One process in the container, in_image/relay.py, carries all connections through the engine's API. So a remote engine
works too, and a new connection starts no process. Each frame has a kind, the number of its connection and a length.
The kinds are O to open a connection, D for data, and C to close it.

One thread does all the reading and writing, because a TLS connection to an engine cannot be shared between threads.
"""

import select
import socket
import ssl
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from vllm_kiln._util.paths import in_image_script
from vllm_kiln.engine.containers import Container

_HEADER = struct.Struct("!cIH")
_LARGEST_DATA = 0xFFFF
# The engine wraps what a process prints in frames of its own, with the number of the stream and a length.
_ENGINE_HEADER = struct.Struct("!BxxxI")
_STANDARD_OUTPUT = 1
_MOST_UNREAD_BYTES = 64 << 20
_LONGEST_COMPLAINT = 2000
_PAUSE_MILLISECONDS = 100
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


@dataclass
class _Client:
    socket: socket.socket
    unsent: bytearray = field(default_factory=bytearray)
    is_closed_by_server: bool = False


class Relay:
    def __init__(self, listener: socket.socket, engine: socket.socket) -> None:
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.has_carried_a_request = False
        self.breakdown = ""
        """Why it stopped before it was asked to."""
        self._listener = listener
        self._engine = engine
        self._clients: dict[int, _Client] = {}
        self._last_number = 0
        self._to_engine = bytearray()
        self._from_engine = bytearray()
        self._from_process = bytearray()
        self._complaints = b""

    def run(self, stop: threading.Event) -> None:
        self._listener.setblocking(False)
        self._engine.setblocking(False)
        try:
            while not stop.is_set():
                self._exchange()
        except OSError as error:
            self.breakdown = self._complaints.decode(errors="replace").strip() or str(error)
        finally:
            self._listener.close()
            for client in self._clients.values():
                client.socket.close()

    def _exchange(self) -> None:
        poll = select.poll()
        poll.register(self._listener, select.POLLIN)
        poll.register(self._engine, _events(self._to_engine))
        for client in self._clients.values():
            poll.register(client.socket, _events(client.unsent))
        ready = dict(poll.poll(_PAUSE_MILLISECONDS))

        if self._engine.fileno() in ready:
            self._read_engine()
        for number, client in list(self._clients.items()):
            if client.socket.fileno() in ready or client.unsent or client.is_closed_by_server:
                self._serve(number, client)
        if self._listener.fileno() in ready:
            self._accept()
        _send_some(self._engine, self._to_engine)

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            connection.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
            )  # Tokens must not wait for each other.
            self._last_number += 1
            self._clients[self._last_number] = _Client(connection)
            self._queue(b"O", self._last_number)

    def _serve(self, number: int, client: _Client) -> None:
        try:
            _send_some(client.socket, client.unsent)
            data = _receive(client.socket)
        except OSError:
            data = b""
        if data:
            self.has_carried_a_request = True
            self._queue(b"D", number, data)
        is_finished = client.is_closed_by_server and not client.unsent
        if data == b"" or is_finished or len(client.unsent) > _MOST_UNREAD_BYTES:
            self._clients.pop(number).socket.close()
            self._queue(b"C", number)

    def _queue(self, kind: bytes, number: int, data: bytes = b"") -> None:
        self._to_engine += _HEADER.pack(kind, number, len(data)) + data

    def _read_engine(self) -> None:
        received = _receive(self._engine)
        if received == b"":
            raise ConnectionError("its process in the container ended")
        self._from_engine += received or b""
        for (stream,), data in _take_frames(self._from_engine, _ENGINE_HEADER):
            if stream == _STANDARD_OUTPUT:
                self._from_process += data
            else:
                self._complaints = (self._complaints + data)[-_LONGEST_COMPLAINT:]
        for (kind, number), data in _take_frames(self._from_process, _HEADER):
            client = self._clients.get(number)
            if client:
                client.unsent += data
                client.is_closed_by_server = kind == b"C"


@contextmanager
def relayed(container: Container, python: str) -> Iterator[Relay]:
    command = [python, "-I", "-S", "-c", in_image_script("relay")]
    with (
        socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as listener,
        container.connected_to(command) as engine,
    ):
        relay = Relay(listener, engine)
        stop = threading.Event()
        thread = threading.Thread(target=relay.run, args=[stop], daemon=True)
        thread.start()
        try:
            yield relay
        finally:
            stop.set()
            thread.join()


def _events(unsent: bytearray) -> int:
    return select.POLLIN | select.POLLOUT if unsent else select.POLLIN


def _receive(connection: socket.socket) -> bytes | None:
    """None if nothing has come yet. A TLS record is smaller than what is asked for, so none stays half read."""
    with suppress(*_WOULD_BLOCK):
        return connection.recv(_LARGEST_DATA)
    return None


def _send_some(connection: socket.socket, unsent: bytearray) -> None:
    if unsent:
        with suppress(*_WOULD_BLOCK):
            del unsent[: connection.send(unsent[:_LARGEST_DATA])]


def _take_frames(buffer: bytearray, header: struct.Struct) -> Iterator[tuple[list[Any], bytes]]:
    """Remove each whole frame from `buffer`. The last field of its header is the length of its data."""
    while len(buffer) >= header.size:
        *fields, length = header.unpack_from(buffer)
        end = header.size + length
        if len(buffer) < end:
            return
        data = bytes(buffer[header.size : end])
        del buffer[:end]
        yield fields, data
