import os
from dataclasses import dataclass

import pytest

from vllm_kiln.cli.main import main


@pytest.fixture(autouse=True)
def apart_from_this_machine(tmp_path_factory):
    """Unit tests see none of the user's settings, and no engine."""
    saved, home = dict(os.environ), tmp_path_factory.mktemp("home")
    for name in saved:
        if name.upper().startswith(("PIP_", "UV_", "CONDA", "XDG_")) or name.lower().endswith("_proxy"):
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
    def run(*words):
        code = main([str(word) for word in words])
        outcome = Outcome(code, *capsys.readouterr())
        assert "Traceback" not in outcome.err
        assert "fault of its own" not in outcome.err
        return outcome

    return run


@pytest.fixture
def host(tmp_path, monkeypatch, apart_from_this_machine):
    from support.fake_host import FakeHost

    monkeypatch.setenv("KILN_HOST_ROOT", str(tmp_path / "host"))
    return FakeHost(tmp_path / "host")
