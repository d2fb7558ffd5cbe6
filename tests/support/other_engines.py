"""Real engines beside the machine's own: current Docker, a Docker that is far away, and Podman.

They need root. Each has its own folder and mount namespace, listens on loopback, and changes no firewall rule.
"""

import json
import os
import shlex
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import trustme

from support.devices import CHECKOUT
from support.ports import free_port
from support.programs import install_conda
from support.site import this_site
from vllm_kiln.engine.os_image import unpack_debian_packages

# Not in the checkout: rootless Podman's user must reach them, and the far engine must not see the checkout.
PROGRAMS = Path("/var/tmp/vllm-kiln-test-engines")
_DOCKER_SUITE, _DOCKER = "forky", ["docker.io", "docker-cli", "containerd", "docker-buildx"]
_NOBODY = 65534
_REMEDY = "Run these tests on Debian."


def install():
    install_docker()
    if (PROGRAMS / "installed").exists():
        return
    for name in ("host", "podman"):
        shutil.rmtree(PROGRAMS / name, ignore_errors=True)
    packages = ["openssh-server", "libwrap0", "uidmap", "libsubid4"]
    unpack_debian_packages(packages, PROGRAMS / "host", _REMEDY, this_site())
    with tempfile.TemporaryDirectory() as scratch:
        install_conda(["podman 5.*"], PROGRAMS / "podman", Path(scratch))
    (PROGRAMS / "installed").touch()


def install_docker():
    if (PROGRAMS / "docker").exists():
        return
    PROGRAMS.mkdir(exist_ok=True)
    site = this_site()
    targets = site.run(
        ["apt-get", "indextargets", "--format=$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    )[1]
    (PROGRAMS / "sources.list").write_text(f"deb {targets.split()[0]} {_DOCKER_SUITE} main\n")
    (PROGRAMS / "apt.conf").write_text(
        f'Dir::Etc::sourcelist "{PROGRAMS}/sources.list"; Dir::Etc::sourceparts "-";\n'
    )
    newer = replace(site, environment={**site.environment, "APT_CONFIG": str(PROGRAMS / "apt.conf")})
    unpack_debian_packages(_DOCKER, PROGRAMS / "docker", _REMEDY, newer)


@dataclass(frozen=True)
class OtherEngine:
    variables: dict
    """What a user sets to reach it."""
    folder: Path
    process: subprocess.Popen

    def on_its_host(self, script):
        command = ["nsenter", f"--target={self.process.pid}", "--mount", "sh", "-ec", script]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@contextmanager
def _folder():
    """Short, since a socket's path is."""
    with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="kiln-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@contextmanager
def _daemon(command, log, is_ready, *, before="", variables=None):
    script = f"mount -t tmpfs run /run\n{before}\nexec {shlex.join(map(str, command))}"
    with log.open("w") as output:
        process = subprocess.Popen(
            ["unshare", "--mount", "--propagation=private", "sh", "-ec", script],
            stdout=output,
            stderr=output,
            cwd="/",
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", **(variables or {})},
        )
    try:
        deadline = time.monotonic() + 120
        while not is_ready():
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield process
    finally:
        process.terminate()
        process.wait()


def _answers(path):
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        connection.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
        return b"200 OK" in connection.recv(100)
    return False


@contextmanager
def _bridge():
    """Never `--bridge=none`, which deletes the machine's own docker0."""
    name = f"kiln{free_port()}"
    subprocess.run(["ip", "link", "add", name, "type", "bridge"], check=True)
    try:
        subprocess.run(
            ["ip", "address", "add", f"172.30.{int(name[4:]) % 250}.1/24", "dev", name], check=True
        )
        yield name
    finally:
        subprocess.run(["ip", "link", "delete", name], check=True)


@contextmanager
def docker(*, containerd_store, settings=None, hidden=()):
    """`hidden` are the folders of this machine that it cannot see."""
    root = PROGRAMS / "docker"
    with _folder() as folder, _bridge() as bridge:
        config = {
            "data-root": str(folder / "data"),
            "exec-root": "/run/docker",
            "pidfile": "/run/docker.pid",
            "bridge": bridge,
            **dict.fromkeys(("iptables", "ip6tables", "ip-forward", "ip-masq"), False),
            "features": {"containerd-snapshotter": containerd_store, "cdi": True},
            "userland-proxy-path": str(next(root.glob("**/docker-proxy"))),
            **(settings or {}),
        }
        config["hosts"] = [f"unix://{folder}/socket", *config.get("hosts", ())]
        (folder / "daemon.json").write_text(json.dumps(config))
        (folder / "client").mkdir()
        plugins = {"cliPluginsExtraDirs": [str(next(root.glob("**/cli-plugins/docker-buildx")).parent)]}
        (folder / "client/config.json").write_text(json.dumps(plugins))
        with _daemon(
            ["dockerd", "--config-file", folder / "daemon.json"],
            folder / "log",
            lambda: _answers(folder / "socket"),
            before="\n".join(f"mount -t tmpfs hidden {shlex.quote(str(path))}" for path in hidden),
            variables={"PATH": f"{root}/usr/sbin:{root}/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
        ) as process:
            variables = {
                "DOCKER_HOST": f"unix://{folder}/socket",
                "DOCKER_CONFIG": str(folder / "client"),
                "PATH": f"{root}/usr/bin:{os.environ['PATH']}",
            }
            yield OtherEngine(variables, folder, process)


@contextmanager
def machines_docker():
    """An empty engine of the machine's own release, with the same kind of store."""
    driver = subprocess.check_output(["docker", "info", "--format={{.Driver}}"], text=True).strip()
    with _folder() as folder, _bridge() as bridge:
        (folder / "daemon.json").write_text("{}")
        options = [f"--data-root={folder}/data", f"--host=unix://{folder}/socket", f"--bridge={bridge}"]
        options += [f"--storage-driver={driver}", f"--config-file={folder}/daemon.json"]
        options += [f"--{name}=false" for name in ("iptables", "ip-forward", "ip-masq")]
        with _daemon(["dockerd", *options], folder / "log", lambda: _answers(folder / "socket")) as process:
            yield OtherEngine({"DOCKER_HOST": f"unix://{folder}/socket"}, folder, process)


@contextmanager
def far_docker(scheme):
    """An engine that shares no folder with the tool. It is reached by `ssh`, or by `tcp` with TLS."""
    authority, port = trustme.CA(), free_port()
    tops = {Path(*path.parts[:2]) for path in (CHECKOUT, Path.home(), Path(tempfile.gettempdir()))}
    with _folder() as keys:
        authority.cert_pem.write_to_path(keys / "ca.pem")
        for prefix, name in (("server-", "127.0.0.1"), ("", "client")):
            issued = authority.issue_cert(name)
            issued.cert_chain_pems[0].write_to_path(keys / f"{prefix}cert.pem")
            issued.private_key_pem.write_to_path(keys / f"{prefix}key.pem")
        files = {"tlscacert": "ca.pem", "tlscert": "server-cert.pem", "tlskey": "server-key.pem"}
        settings = {name: str(keys / file) for name, file in files.items()}
        settings |= {"tlsverify": True, "hosts": [f"tcp://127.0.0.1:{port}"]}
        with (
            docker(containerd_store=False, settings=settings, hidden=tops) as engine,
            _sshd(engine, keys) as ssh,
        ):
            tls = {
                "DOCKER_HOST": f"tcp://127.0.0.1:{port}",
                "DOCKER_TLS_VERIFY": "1",
                "DOCKER_CERT_PATH": str(keys),
            }
            yield replace(engine, variables=engine.variables | {"tcp": tls, "ssh": ssh}[scheme])


@contextmanager
def _sshd(engine, keys):
    port, host = free_port(), PROGRAMS / "host"
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / name], check=True)
    (keys / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {keys}/host\nAuthorizedKeysFile {keys}/user.pub\n"
        "StrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        f"SetEnv DOCKER_HOST={engine.variables['DOCKER_HOST']}\n"
    )
    (keys / "known_hosts").write_text(f"[127.0.0.1]:{port} {(keys / 'host.pub').read_text()}")
    # ssh finds its settings by the account and not by HOME, so a wrapper stands for ~/.ssh/config.
    (keys / "bin").mkdir()
    options = f"-F none -i {keys}/user -o UserKnownHostsFile={keys}/known_hosts -o BatchMode=yes"
    (keys / "bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} {options} "$@"\n')
    (keys / "bin/ssh").chmod(0o755)
    (keys / "passwd").write_text(
        f"root:x:0:0::{keys}:/bin/sh\nsshd:x:{_NOBODY}:{_NOBODY}::/run/sshd:/bin/false\n"
    )

    def is_ready():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with _daemon(
        [host / "usr/sbin/sshd", "-D", "-e", "-f", keys / "sshd_config"],
        keys / "log",
        is_ready,
        before=f"mkdir -m 755 /run/sshd; mount --bind {keys}/passwd /etc/passwd",
        variables={"LD_LIBRARY_PATH": str(next(host.glob("**/libwrap.so.0")).parent)},
    ):
        yield {
            "DOCKER_HOST": f"ssh://root@127.0.0.1:{port}",
            "PATH": f"{keys}/bin:{engine.variables['PATH']}",
        }


@contextmanager
def podman(*, rootless):
    root, host = PROGRAMS / "podman", PROGRAMS / "host"
    with _folder() as folder:
        for name in ("home/.config/containers", "run", "etc"):
            (folder / name).mkdir(parents=True)
        settings = folder / "home/.config/containers"
        shutil.copy(root / "etc/containers/policy.json", settings)
        (settings / "storage.conf").write_text(
            f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/data"\nrunroot = "{folder}/run/storage"\n'
        )
        (settings / "registries.conf").write_text('[[registry]]\nlocation = "127.0.0.1"\ninsecure = true\n')
        (settings / "containers.conf").write_text(
            # Its defaults are above what a sandboxed machine may grant.
            '[containers]\ndefault_ulimits = ["nofile=8192:8192", "nproc=8192:8192"]\nnetns = "slirp4netns"\n'
            '[network]\nfirewall_driver = "none"\ndefault_rootless_network_cmd = "slirp4netns"\n'
            f'[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\nruntime = "runc"\n'
            f'helper_binaries_dir = ["{root}/lib/podman", "{root}/libexec/podman", "{root}/bin"]\n'
            f'conmon_path = ["{root}/bin/conmon"]\n[engine.runtimes]\nrunc = ["{root}/bin/runc"]\n'
        )
        variables = {
            "PATH": f"{root}/bin:{host}/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(folder / "home"),
            "TMPDIR": str(folder),
            "XDG_RUNTIME_DIR": str(folder / "run"),
            "CONTAINERS_CONF": str(settings / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(settings / "storage.conf"),
            "CONTAINERS_REGISTRIES_CONF": str(settings / "registries.conf"),
        }
        command = ["podman", "system", "service", "--time=0", f"unix://{folder}/socket"]
        (folder / "etc/containers").symlink_to(settings)
        for name in ("subuid", "subgid"):
            (folder / "etc" / name).write_text("nobody:200000:65536\n")
        # Its /etc and libraries are this machine's, with a few more files.
        before = f"mount -t overlay etc -o lowerdir={folder}/etc:/etc /etc\n"
        before += f"mount -t overlay lib -o lowerdir={host}/usr/lib:/usr/lib /usr/lib\n"
        before += "mount -t tmpfs net /dev/net; mknod -m 666 /dev/net/tun c 10 200"  # As udev would make it.
        if rootless:
            subprocess.run(["chown", "-R", f"{_NOBODY}:{_NOBODY}", folder], check=True)
            command = ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", *command]
        with ExitStack() as stack:
            stack.callback(_end_pause_process, folder)
            process = stack.enter_context(
                _daemon(
                    command,
                    folder / "log",
                    lambda: _answers(folder / "socket"),
                    before=before,
                    variables=variables,
                )
            )
            yield OtherEngine({"DOCKER_HOST": f"unix://{folder}/socket"}, folder, process)


def _end_pause_process(folder):
    """Rootless Podman leaves one behind, to hold its user namespace."""
    for file in folder.glob("run/libpod/tmp/pause.pid"):
        with suppress(ProcessLookupError):
            os.kill(int(file.read_text()), 9)


@contextmanager
def buildkit_of(engine):
    """The address of that engine's BuildKit, for buildx's `remote` driver. No distribution has buildkitd alone."""

    class Upgrading(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as daemon, suppress(OSError):
                daemon.connect(str(engine.folder / "socket"))
                daemon.sendall(
                    b"POST /grpc HTTP/1.1\r\nHost: docker\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n"
                )
                heading = b""
                while not heading.endswith(b"\r\n\r\n"):
                    heading += daemon.recv(1) or b"\r\n\r\n"
                threading.Thread(target=_copy, args=(daemon, self.request), daemon=True).start()
                _copy(self.request, daemon)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Upgrading) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"tcp://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def _copy(source, target):
    with suppress(OSError):
        while block := source.recv(1 << 16):
            target.sendall(block)
        target.shutdown(socket.SHUT_WR)
