"""A real kube-apiserver with etcd, on loopback. It has no nodes and no controllers, so no pod ever runs."""

import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import requests
import trustme

_TOKEN = "test-admin"
_GROUPS = {"Deployment": "apis/apps/v1"}


class Cluster:
    def __init__(self, port, ca_file):
        self._address = f"https://127.0.0.1:{port}"
        self._session = requests.Session()
        self._session.trust_env = False
        self._session.verify = str(ca_file)
        self._session.headers["Authorization"] = f"Bearer {_TOKEN}"

    def is_ready(self):
        with suppress(requests.ConnectionError):
            return self._session.get(f"{self._address}/readyz", timeout=10).ok
        return False

    def apply(self, document):
        """As `kubectl apply --server-side --validate=strict` does."""
        kind = document["kind"]
        metadata = document["metadata"]
        scope = "" if kind == "Namespace" else f"namespaces/{metadata.get('namespace', 'default')}/"
        return self._session.patch(
            f"{self._address}/{_GROUPS.get(kind, 'api/v1')}/{scope}{kind.lower()}s/{metadata['name']}",
            params={"fieldManager": "tests", "fieldValidation": "Strict"},
            headers={"Content-Type": "application/apply-patch+yaml"},
            json=document,
            timeout=60,
        )

    def add_namespace(self, name, profile):
        labels = {"pod-security.kubernetes.io/enforce": profile}
        metadata = {"name": name, "labels": labels}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}).raise_for_status()


def _free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextmanager
def _running(command, log):
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def started_cluster(folder):
    client_port, peer_port, port = _free_ports(3)
    client = f"http://127.0.0.1:{client_port}"
    peer = f"http://127.0.0.1:{peer_port}"
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
    (folder / "tokens.csv").write_text(f"{_TOKEN},admin,1,system:masters\n")
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": client,
        "advertise-client-urls": client,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
    }
    server = {
        "etcd-servers": client,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "token-auth-file": folder / "tokens.csv",
        "service-cluster-ip-range": "10.0.0.0/24",
        "service-account-issuer": "https://127.0.0.1",
        "disable-admission-plugins": "ServiceAccount",  # Only a controller makes the default account.
        "allow-privileged": "true",
    }
    for flag in ("tls-cert", "tls-private-key", "service-account-key", "service-account-signing-key"):
        server[f"{flag}-file"] = folder / "tls.pem"

    def command(program, flags):
        return [program, *(f"--{flag}={value}" for flag, value in flags.items())]

    with (
        _running(command("etcd", etcd), folder / "etcd.log"),
        _running(command("kube-apiserver", server), folder / "server.log") as process,
    ):
        cluster = Cluster(port, folder / "ca.pem")
        deadline = time.monotonic() + 300
        while not cluster.is_ready():
            is_starting = process.poll() is None and time.monotonic() < deadline
            assert is_starting, (folder / "server.log").read_text()[-3000:]
            time.sleep(0.2)
        yield cluster
