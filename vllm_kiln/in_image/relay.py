"""Carry connections from standard input to the server, and its answers to standard output.

It runs beside the server, in a container that has no network. proving/relay.py is the other end, and describes the
frames. Standard library only.
"""

import asyncio
import json
import os
import ssl
import struct
import sys
from contextlib import suppress

STATE = os.environ.get("KILN_STATE_DIR") or "/tmp/vllm-kiln"
HEADER = struct.Struct("!cIH")
LARGEST_DATA = 0xFFFF
EVERY_ADDRESS = ("", "0.0.0.0", "::")


async def connect() -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    with open(f"{STATE}/server.json", encoding="utf-8") as stream:
        server = json.load(stream)
    context = None
    if server.get("tls"):
        # The certificate names the public host, and this connection never leaves the container.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if server.get("uds"):
        name = "" if context else None
        return await asyncio.open_unix_connection(server["uds"], ssl=context, server_hostname=name)
    host = "127.0.0.1" if server["host"] in EVERY_ADDRESS else server["host"]
    return await asyncio.open_connection(host, server["port"], ssl=context)


def send(kind: bytes, number: int, data: bytes = b"") -> None:
    sys.stdout.buffer.write(HEADER.pack(kind, number, len(data)) + data)
    sys.stdout.buffer.flush()


async def pass_requests(requests: asyncio.Queue[bytes], writer: asyncio.StreamWriter) -> None:
    """A client that leaves closes the connection, which is how vLLM learns to drop its request."""
    while data := await requests.get():
        writer.write(data)
    writer.close()


async def carry(number: int, requests: asyncio.Queue[bytes]) -> None:
    with suppress(OSError):
        reader, writer = await connect()
        passing = asyncio.create_task(pass_requests(requests, writer))
        try:
            while data := await reader.read(LARGEST_DATA):
                send(b"D", number, data)
        finally:
            passing.cancel()
            writer.close()
    send(b"C", number)


async def main() -> None:
    frames = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(frames), sys.stdin
    )
    queues: dict[int, asyncio.Queue[bytes]] = {}
    tasks = set()  # asyncio itself keeps no task alive.
    with suppress(asyncio.IncompleteReadError):
        while True:
            kind, number, size = HEADER.unpack(await frames.readexactly(HEADER.size))
            data = await frames.readexactly(size)
            if kind == b"O":
                queues[number] = asyncio.Queue()
                task = asyncio.create_task(carry(number, queues[number]))
                tasks.add(task)
                task.add_done_callback(tasks.discard)
            elif kind == b"D":
                queues[number].put_nowait(data)
            else:
                queues.pop(number).put_nowait(b"")


if __name__ == "__main__":
    asyncio.run(main())
