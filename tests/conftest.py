import os
import ssl
from dataclasses import dataclass
from pathlib import Path

import pytest

# No test may try an outside image registry, or let vLLM report usage.
os.environ.update(KILN_PULL="never", VLLM_NO_USAGE_STATS="1", COSIGN_PASSWORD="key-Pa55word")
os.environ["KILN_PUBLIC_SNAPSHOT"] = "never"  # Nor may one ask Debian's snapshot service.
for name in ("CI", "GITHUB_STEP_SUMMARY"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session", autouse=True)
def _own_state(tmp_path_factory):
    """The tests share the machine's cache, but the failures that they cause must not block the machine's images."""
    from vllm_kiln._util.cache import find_cache
    from vllm_kiln.proving.history import move_records_out_of

    move_records_out_of(find_cache(os.environ))  # Or the first test would take them into its own folder.
    os.environ.pop("KILN_STATE_HOME", None)
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def another_machine(tmp_path):
    """The variables of a machine that shares the engine, and has built and tested nothing."""
    return {"KILN_CACHE_DIR": str(tmp_path / "other-cache"), "KILN_STATE_HOME": str(tmp_path / "other-state")}


@pytest.fixture
def images(tmp_path):
    from support.devices import DeviceFolder

    return DeviceFolder(tmp_path / "images")


@pytest.fixture
def apart_from_this_machine(tmp_path_factory):
    """The test sees none of the user's settings, and no engine."""
    from vllm_kiln.site.settings import CA_VARIABLES

    saved, home = dict(os.environ), tmp_path_factory.mktemp("home")
    for name in saved:
        is_a_tools = name.upper().startswith(("PIP_", "UV_", "CONDA", "XDG_", "DOCKER_"))
        if is_a_tools or name.lower().endswith("_proxy") or name in CA_VARIABLES:
            del os.environ[name]
    (home / "kiln.toml").touch()
    os.environ.update(
        HOME=str(home),
        PIP_CONFIG_FILE=os.devnull,
        KILN_CONFIG=str(home / "kiln.toml"),
        KILN_CACHE_DIR=str(home / "cache"),
        DOCKER_HOST=f"unix://{home}/no-engine.sock",
    )
    yield
    os.environ.clear()
    os.environ.update(saved)


@pytest.fixture
def host(tmp_path, monkeypatch, apart_from_this_machine):
    from support.fake_host import FakeHost

    monkeypatch.setenv("KILN_HOST_ROOT", str(tmp_path / "host"))
    return FakeHost(tmp_path / "host")


@pytest.fixture
def new_mirror(tmp_path_factory, monkeypatch, apart_from_this_machine):
    """Starts a mirror with a CA of its own. The machine's public CAs are hidden: they are slow to load."""
    from support.mirror import Mirror

    (public := tmp_path_factory.mktemp("public") / "ca.pem").touch()
    paths, mirrors = ssl.get_default_verify_paths()._replace(openssl_cafile=str(public)), []
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)

    def start():
        mirrors.append(Mirror(tmp_path_factory.mktemp("mirror")))
        return mirrors[-1]

    yield start
    for mirror in mirrors:
        mirror.close()


@pytest.fixture
def site_mirror(new_mirror):
    """An empty mirror, which kiln.toml names."""
    mirror = new_mirror()
    settings = (
        f'ca_bundle = "{mirror.ca}"\n[mirrors]\npython = "{mirror.index}"\nconda = "{mirror.channel}"\n'
    )
    Path(os.environ["KILN_CONFIG"]).write_text(settings)
    return mirror


@pytest.fixture
def sites(tmp_path, new_mirror):
    """Makes an environment whose own mirror, CA and cache hold that version of `web`."""
    from support.mirror import vllm_release, wheel

    def make(version):
        (folder := tmp_path / version).mkdir()
        mirror = new_mirror()
        for release in (wheel("uv", "0.13.0"), wheel("web", version), vllm_release("0.32.1")):
            mirror.publish(release)
        (folder / "kiln.toml").write_text(f'ca_bundle = "{mirror.ca}"\nmirrors.python = "{mirror.index}"\n')
        return {**os.environ, "KILN_CONFIG": f"{folder}/kiln.toml", "KILN_CACHE_DIR": f"{folder}/cache"}

    return make


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def kiln(capsys):
    from vllm_kiln.cli.main import main

    def run(*words):
        code = main([str(word) for word in words])
        outcome = Outcome(code, *capsys.readouterr())
        assert "Traceback" not in outcome.err
        assert "fault of its own" not in outcome.err
        return outcome

    return run


@pytest.fixture(scope="session")
def installed_tool(tmp_path_factory):
    from support.installing import installed

    return installed(None, tmp_path_factory.mktemp("installed"))


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    from support.registry import Registry

    with Registry(tmp_path_factory.mktemp("registry")) as started:
        yield started


@pytest.fixture(scope="session")
def secure_registry(tmp_path_factory):
    """With TLS and a password."""
    from support.registry import Registry

    with Registry(tmp_path_factory.mktemp("secure"), secure=True) as started:
        yield started


@pytest.fixture
def repo(registry):
    return registry.new_repository()


@pytest.fixture
def relay(registry):
    from support.registry import relay_to

    with relay_to(registry) as started:
        yield started
