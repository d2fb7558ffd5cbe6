"""The relay of `--run` through a real engine, to a small server in a container that has no network."""

import os
from concurrent.futures import ThreadPoolExecutor

import requests

from support.site import this_site
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.containers import Deadline, created
from vllm_kiln.engine.launch import Launch
from vllm_kiln.proving.relay import relayed

ECHO_SERVER = """
import http.server, json, pathlib

class Echo(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo)
pathlib.Path("/tmp/vllm-kiln").mkdir(exist_ok=True)
pathlib.Path("/tmp/vllm-kiln/server.json").write_text(json.dumps({"host": "", "port": server.server_port}))
server.serve_forever()
"""
UNTIL_READY = "until [ -s /tmp/vllm-kiln/server.json ]; do sleep 0.1; done"


def check_relay(image_id):
    def is_echoed(body):
        session = requests.Session()
        session.trust_env = False
        return session.post(relay.url, data=body, timeout=60).content == body

    bodies = [os.urandom(1_000_000) for _ in range(4)]
    with created(connect(this_site()), Launch(image_id, "test", ["-c", ECHO_SERVER], "python")) as container:
        container.start()
        container.execute(["sh", "-c", UNTIL_READY], Deadline(60))
        with relayed(container, "python") as relay, ThreadPoolExecutor(len(bodies)) as pool:
            assert all(pool.map(is_echoed, bodies))
