import json
import os

import pytest

from vllm_kiln_plugin.entrypoint import __main__ as entrypoint
from vllm_kiln_plugin.entrypoint import home


@pytest.fixture
def executed(tmp_path, monkeypatch):
    spec = {"serve": {"args": ["--port", "81"], "kv_cache_share": 0}}
    (tmp_path / "device.json").write_text(json.dumps({"format": 1, "spec": spec}))
    (tmp_path / "vllm").touch(0o755)
    for name in ("KILN_HOME", "KILN_STATE_DIR", "HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("KILN_PORTABLE", raising=False)
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    calls = []
    monkeypatch.setattr(os, "execve", lambda *call: calls.append(call))
    return calls


def test_it_records_fresh_state_without_secrets_and_runs_vllm(tmp_path, executed):
    (tmp_path / "processes").mkdir()
    (tmp_path / "processes/7.json").touch()
    secrets = ["--api_key", "a", "b", "--hf-token=c"]
    entrypoint.main(["m", *secrets])
    [(_, words, environment)] = executed
    assert words == [str(tmp_path / "vllm"), "serve", "m", "--port", "81", *secrets]
    assert environment["KILN_SERVER_PID"] == str(os.getpid())
    assert not list((tmp_path / "processes").iterdir())
    server = json.loads((tmp_path / "server.json").read_text())
    assert server.pop("arguments") == ["m", "--port", "81", "--api_key", "***", "***", "--hf-token=***"]
    assert server == {"format": 1, "host": "0.0.0.0", "port": 81, "tls": False, "uds": None}


def test_no_arguments_give_the_usage(executed, capsys):
    assert (entrypoint.main([]), executed) == (2, [])
    assert "usage:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variable", "remedy"), [("TMPDIR", "--tmpfs"), ("KILN_STATE_DIR", "--tmpfs"), ("KILN_HOME", "Rebuild")]
)
def test_an_unusable_folder_is_explained(tmp_path, executed, monkeypatch, capsys, variable, remedy):
    monkeypatch.setenv(variable, str(tmp_path / "vllm"))
    assert (entrypoint.main(["m"]), executed) == (3, [])
    assert remedy in capsys.readouterr().err


@pytest.mark.parametrize(
    ("read_only", "variable", "target"),
    [
        ({"home"}, "HF_HOME", ""),
        ({".cache"}, "HF_HOME", ""),
        ({".cache", "huggingface"}, "HF_HUB_CACHE", "hub"),
    ],
)
def test_a_read_only_home_moves_but_keeps_its_models(tmp_path, monkeypatch, read_only, variable, target):
    models = tmp_path / "home/.cache/huggingface"
    (models / "hub").mkdir(parents=True)
    monkeypatch.setattr(home, "_writable", lambda path: path.is_dir() and path.name not in read_only)
    changes = home.settle(
        {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path), "USER": "u", "LOGNAME": "u"}
    )
    assert changes == {"HOME": f"{tmp_path}/vllm-kiln-home-{os.getuid()}", variable: str(models / target)}


def test_a_uid_with_no_passwd_entry_gets_a_name(tmp_path, monkeypatch):
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert home.settle({"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}) == {
        "USER": "kiln",
        "LOGNAME": "kiln",
    }


def test_vllm_runs_in_the_python_that_has_the_plugin(tmp_path, executed):
    (tmp_path / "vllm").write_text("#!/usr/bin/python3\n")
    entrypoint.main(["m"])
    [(program, words, _)] = executed
    assert [program, *words[:2]] == [str(tmp_path / name) for name in ("python", "python", "vllm")]
