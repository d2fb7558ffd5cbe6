"""`--run` with real programs, the real relay and a small server. A process stands in for the container."""

import json
import os
import shlex
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

import pytest
import requests
import trustme

from support.site import this_site
from vllm_kiln._util.masking import remember_secret
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.errors import UsageError
from vllm_kiln.planning.document import device_document
from vllm_kiln.proving.relay import relayed
from vllm_kiln.proving.team_programs import TeamProgram, run_team_program, team_programs

ASK = shlex.join(
    [
        sys.executable,
        "-c",
        "import os, urllib.request as r; r.urlopen(os.environ['OPENAI_BASE_URL'] + '/models')",
    ]
)
TOGETHER = 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/together":
            self.server.barrier.wait(20)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"first\n")
        if self.path == "/stream":
            self.server.first_was_read.wait(20)
            self.wfile.write(b"second\n" if self.server.first_was_read.is_set() else b"too late\n")
        if self.path == "/until-closed":
            self.rfile.read()
            self.server.client_left.set()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = TOGETHER


class ProcessForContainer:
    def __init__(self, state):
        self.state = state

    @contextmanager
    def connected_to(self, command):
        ours, theirs = socket.socketpair()
        theirs.settimeout(30)  # The relay makes its input non-blocking, and this is the same socket.
        variables = {"KILN_STATE_DIR": str(self.state)}
        self.process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.PIPE, env=variables)
        with self.process, ours, ThreadPoolExecutor(1) as pool:
            pool.submit(self._frame, theirs)
            try:
                yield ours
            finally:
                self.process.kill()

    def _frame(self, theirs):
        """In pieces that do not end where the relay's own frames do."""
        with theirs, suppress(OSError):
            while piece := self.process.stdout.read1(5000):
                theirs.sendall(struct.pack("!BxxxI", 1, len(piece)) + piece)


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.barrier = threading.Barrier(TOGETHER)
        server.first_was_read = threading.Event()
        server.client_left = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def container(server, tmp_path):
    (tmp_path / "server.json").write_text(json.dumps({"host": "0.0.0.0", "port": server.server_port}))
    return ProcessForContainer(tmp_path)


@pytest.fixture
def relay(container):
    with relayed(container, sys.executable) as relay:
        yield relay


@pytest.fixture
def run(relay, tmp_path):
    def run(command, seconds=60, listener=None, **variables):
        site = this_site(listener)
        site = replace(site, environment={**site.environment, **variables})
        run.log = site.cache.new_log("team", "run")
        return run_team_program(TeamProgram("team-run", command, tmp_path, site), relay, {}, seconds, run.log)

    return run


def send(method, url, **options):
    session = requests.Session()
    session.trust_env = False
    return session.request(method, url, timeout=30, **options)


def has_ended(pid_file):
    state = Path(f"/proc/{pid_file.read_text().strip()}/stat")
    for _ in range(100):
        try:
            if state.read_text().split()[2] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.02)
    return False


def test_a_stream_arrives_while_it_is_written(relay, server):
    answer = send("GET", f"{relay.url}/stream", stream=True)
    assert answer.raw.read(6) == b"first\n"
    server.first_was_read.set()
    assert answer.raw.read() == b"second\n"


def test_many_requests_are_open_at_once(relay):
    with ThreadPoolExecutor(TOGETHER) as pool:
        answers = pool.map(lambda _: send("GET", f"{relay.url}/together").text, range(TOGETHER))
        assert list(answers) == ["first\n"] * TOGETHER


def test_large_bodies_do_not_mix(relay):
    bodies = [os.urandom(2_000_000) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert (
            list(pool.map(lambda body: send("POST", relay.url, data=body).content == body, bodies))
            == [True] * 3
        )


def test_a_server_with_tls_on_a_unix_socket_is_offered_as_plain_http(container, tmp_path_factory):
    class UnixServer(ThreadingUnixStreamServer):
        daemon_threads = True

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("public.example").configure_cert(context)
    path = str(tmp_path_factory.mktemp("s") / "s")
    (container.state / "server.json").write_text(json.dumps({"uds": path, "tls": True}))
    with UnixServer(path, Handler) as server, relayed(container, sys.executable) as relay:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert send("GET", relay.url).text == "first\n"


def test_the_server_learns_that_a_client_left(relay, server):
    send("GET", f"{relay.url}/until-closed", stream=True).close()
    assert server.client_left.wait(20)


def test_clients_do_not_wait_for_a_container_that_has_ended(relay, container):
    container.process.kill()
    with pytest.raises(requests.ConnectionError):
        send("GET", relay.url)


@pytest.mark.parametrize(
    ("command", "status", "is_inconclusive"),
    [
        (ASK, "passed", False),
        (f"{ASK}; exit 1", "failed", False),
        (f"{ASK}; no-such-program", "failed", True),
        (f"{ASK}; kill -9 $$", "failed", True),
        ("true", "failed", True),
        ("false", "failed", True),
    ],
    ids=["passes", "fails", "is missing", "is killed", "passes without asking", "fails without asking"],
)
def test_only_a_program_that_asked_and_ended_by_itself_speaks_of_the_image(
    run, command, status, is_inconclusive
):
    check = run(command).check
    assert (check.status, check.inconclusive) == (status, is_inconclusive)


def test_another_command_is_another_check(run):
    assert run("exit 1").check.digest != run("exit 0").check.digest


def test_a_proxy_does_not_get_the_requests(run):
    assert run(ASK, http_proxy="http://127.0.0.1:9", no_proxy="example.org").check.status == "passed"


def test_the_output_is_masked_and_stays_out_of_the_evidence(run):
    remember_secret("open-sesame-77")
    outcome = run("echo said $WORD; exit 1", WORD="open-sesame-77")
    assert run.log.text() == "said ****\n"
    assert "| said ****" in outcome.remedy
    assert "***" not in outcome.check.detail


def test_it_does_not_get_what_publishing_needs(run):
    run(
        "echo ${KILN_PASSWORD-absent} ${COSIGN_PRIVATE_KEY-absent}", KILN_PASSWORD="a", COSIGN_PRIVATE_KEY="b"
    )
    assert run.log.text() == "absent absent\n"


def test_a_timeout_ends_all_that_it_started(run, tmp_path):
    check = run("sleep 600 & echo $! >pid; wait", seconds=1).check
    assert check.inconclusive
    assert has_ended(tmp_path / "pid")


def test_what_it_left_in_the_background_is_ended_and_not_waited_for(run, tmp_path):
    assert run(f"sleep 600 & echo $! >pid; {ASK}").check.status == "passed"
    assert has_ended(tmp_path / "pid")


def test_progress_shows_its_last_line_and_an_interrupt_ends_it(run, tmp_path):
    def interrupt(event):
        if event.text == "running team-run: 40%":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(r"sleep 600 & echo $! >pid; printf '20%%\r40%%\r'; wait", listener=interrupt)
    assert has_ended(tmp_path / "pid")


@pytest.fixture
def team(images):
    images.add("parent", 'extends = "cpu"\nsmoke.run = "pytest checks"')
    images.add("team", 'extends = "parent"')
    return images.load("team")


def programs_of(device, typed, found):
    manifest = Manifest.model_validate_json(json.dumps(device_document(device)))
    return team_programs(manifest, typed, lambda name: found, this_site())


def test_a_typed_command_adds_to_the_devices_which_runs_beside_its_file(team, images):
    assert [(program.command, program.folder) for program in programs_of(team, "true", team)] == [
        ("pytest checks", images.path / "parent"),
        ("true", Path.cwd()),
    ]


def test_an_image_does_not_have_the_command(team):
    assert "pytest" not in json.dumps(device_document(team))


@pytest.mark.parametrize("typed", ["", "true"])
def test_without_the_device_file_the_test_is_refused(team, images, typed):
    for found in (None, images.load("cpu")):
        with pytest.raises(UsageError, match="never taken from an image"):
            programs_of(team, typed, found)


def test_a_device_file_from_an_archive_supplies_no_command(team):
    unpacked = replace(team, chain=(this_site().cache.path("offline") / "team/device.toml",))
    with pytest.raises(UsageError, match="or an archive"):
        programs_of(team, "", unpacked)


def test_the_same_command_may_be_typed_in_place_of_the_device_file(team):
    assert [program.name for program in programs_of(team, "pytest checks", None)] == ["team-run"]
