import os
from dataclasses import dataclass

import pytest

# No test may try an outside image registry, or let vLLM report usage.
os.environ.update(KILN_PULL="never", VLLM_NO_USAGE_STATS="1", COSIGN_PASSWORD="key-Pa55word")
for name in ("CI", "GITHUB_STEP_SUMMARY"):
    os.environ.pop(name, None)


@pytest.fixture
def images(tmp_path):
    from support.devices import DeviceFolder

    return DeviceFolder(tmp_path / "images")


@pytest.fixture
def apart_from_this_machine(tmp_path_factory):
    """The test sees none of the user's settings, and no engine."""
    saved, home = dict(os.environ), tmp_path_factory.mktemp("home")
    for name in saved:
        if name.upper().startswith(("PIP_", "UV_", "CONDA", "XDG_", "DOCKER_")) or name.lower().endswith(
            "_proxy"
        ):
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
