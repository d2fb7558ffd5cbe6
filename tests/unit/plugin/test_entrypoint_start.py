import json
import os
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from vllm_kiln.in_image import install_plugin
from vllm_kiln_plugin.entrypoint import __main__ as entrypoint
from vllm_kiln_plugin.entrypoint import home


@pytest.fixture
def executed(tmp_path, monkeypatch):
    spec = {"serve": {"args": ["--port", "81"], "kv_cache_share": 0}, "vllm": {"version": "0.32.0"}}
    (tmp_path / "device.json").write_text(json.dumps({"format": 1, "spec": spec}))
    (tmp_path / "vllm").touch(0o755)
    for name in ("KILN_HOME", "KILN_STATE_DIR", "KILN_LAST_WORDS", "HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("KILN_PORTABLE", raising=False)
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    monkeypatch.setattr(entrypoint.supervisor, "fork_server", lambda *_: None)
    monkeypatch.setitem(sys.modules, "vllm_kiln_plugin.startup", SimpleNamespace())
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
    assert server.pop("arguments") == ["m", "--port", "81", "--api_key", "****", "****", "--hf-token=****"]
    assert server == {"format": 1, "host": "0.0.0.0", "port": 81, "tls": False, "uds": None}


def test_the_portable_kernels_decline_a_gguf_model(executed, monkeypatch):
    monkeypatch.setenv("KILN_PORTABLE", "1")
    assert entrypoint.main(["org/name:Q4_K_M"]) == 69


def test_no_arguments_give_the_usage(executed, capsys):
    assert entrypoint.main([]) == 2
    assert executed == []
    assert "usage:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variable", "remedy"), [("TMPDIR", "--tmpfs"), ("KILN_STATE_DIR", "--tmpfs"), ("KILN_HOME", "Rebuild")]
)
def test_an_unusable_folder_is_explained(tmp_path, executed, monkeypatch, capsys, variable, remedy):
    monkeypatch.setenv(variable, str(tmp_path / "vllm"))
    assert entrypoint.main(["m"]) == 3
    assert executed == []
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
    monkeypatch.setattr(home, "is_writable", lambda path: path.is_dir() and path.name not in read_only)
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


@pytest.mark.parametrize(
    ("given", "run"),
    [
        ("serve m", "serve m --port 81"),
        ("vllm serve m", "serve m --port 81"),
        ("vllm bench serve", "bench serve"),
        ("vllm", ""),
        ("/absent --help=all", "serve /absent --help=all"),
    ],
)
def test_vllms_own_words_may_come_first(tmp_path, executed, given, run):
    entrypoint.main(given.split())
    [(_, words, _)] = executed
    assert words == [str(tmp_path / "vllm"), *run.split()]
    assert (tmp_path / "server.json").exists() == ("81" in run)


@pytest.mark.parametrize(
    ("is_vendors", "ours", "theirs"), [(False, "env/bin", "env/libexec"), (True, "bin", "env/bin")]
)
def test_the_vllm_command_leads_here_and_on_to_vllms_own(
    tmp_path, executed, monkeypatch, is_vendors, ours, theirs
):
    programs = ["env/bin/python", "env/bin/vllm"]
    if is_vendors:
        programs.append("bin/python")
    for name in programs:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('#!/bin/sh\necho "$@"\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr("sys.executable", str(tmp_path / "env/bin/python"))
    monkeypatch.setattr(install_plugin, "VENDORS_PYTHON", tmp_path / "bin/python")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{tmp_path}/env/bin")
    install_plugin.wrap_vllm_command()
    assert shutil.which("vllm") == str(tmp_path / ours / "vllm")
    _, module, *arguments = subprocess.check_output(["vllm", "serve", "m"], text=True).split()
    assert module == entrypoint.__package__
    assert entrypoint.main(arguments) == 0
    assert executed[0][1] == [str(tmp_path / theirs / "vllm"), "serve", "m", "--port", "81"]


def test_a_second_server_leaves_the_first_ones_state(tmp_path, executed):
    entrypoint.main(["m"])
    entrypoint.main(["m", "--port", "82"])
    assert len(executed) == 2
    assert json.loads((tmp_path / "server.json").read_text())["port"] == 81


@pytest.fixture
def small_shared_memory(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 * 2**20))


@pytest.mark.usefixtures("small_shared_memory")
@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["/absent"], 2, "/absent does not exist"),
        (["m", "--enforce-eager", "--api-key sesame"], 2, "Split them"),
        (["m --api-key sesame"], 2, "Split them"),
        (["vllm serve m"], 2, "Split them"),
        (["m", "--tensor-par", "2"], 3, "--shm-size"),
    ],
)
def test_a_start_that_must_fail_is_refused(executed, capsys, words, code, message):
    assert entrypoint.main(words) == code
    assert executed == []
    said = capsys.readouterr().err
    assert message in said
    assert "sesame" not in said


@pytest.mark.usefixtures("small_shared_memory")
@pytest.mark.parametrize(
    ("words", "zone", "warning"),
    [
        ("m -dp 2 --chat-template /{{x}}", "Asia/Tokyo", ""),
        ("m -tp 2 --distributed-executor-backend ray", "JST-9", "--shm-size"),
        ("m --ssl-keyfile /absent.pem", ":Asia/Tokyo", "/absent.pem"),
        ("m", "Asia/Tokio", "times are in UTC"),
    ],
)
def test_a_start_that_may_work_gets_at_most_a_warning(
    tmp_path, executed, monkeypatch, capsys, words, zone, warning
):
    (tmp_path / "Asia").mkdir()
    (tmp_path / "Asia/Tokyo").touch()
    monkeypatch.setenv("TZDIR", str(tmp_path))
    monkeypatch.setenv("TZ", zone)
    entrypoint.main(words.split())
    said = capsys.readouterr().err.splitlines()
    assert len(executed) == 1
    assert len(said) == (1 if warning else 0)
    assert all(warning in line for line in said)


def test_a_kubernetes_services_address_is_not_taken_for_a_port(executed, monkeypatch):
    monkeypatch.setenv("VLLM_PORT", "tcp://10.0.0.1:8000")
    monkeypatch.setenv("VLLM_DP_MASTER_PORT", "9000")
    entrypoint.main(["m"])
    [(_, _, environment)] = executed
    assert environment.get("VLLM_PORT") is None
    assert environment["VLLM_DP_MASTER_PORT"] == "9000"


def test_a_kernel_without_ipv6_serves_on_ipv4(executed, monkeypatch):
    monkeypatch.setattr(socket, "AF_INET6", socket.AF_UNSPEC)
    entrypoint.main(["m", "--host", "::"])
    assert executed[0][1][-2:] == ["--host", "0.0.0.0"]


@pytest.mark.parametrize(
    ("mounts", "is_open", "note"),
    [
        (["root/.cache/huggingface"], False, "Mount it at /home/kiln/.cache/huggingface"),
        (["root/.cache"], True, "Using the Hugging Face cache"),
        (["root/.cache/huggingface", "/home/kiln/.cache/huggingface"], False, ""),
        (["elsewhere"], True, ""),
    ],
)
def test_a_cache_in_roots_home_is_used_or_pointed_out(tmp_path, monkeypatch, mounts, is_open, note):
    cache = tmp_path / "root/.cache/huggingface"
    if is_open:
        cache.mkdir(parents=True)
    (tmp_path / "mountinfo").write_text("".join(f"1 2 0:3 / {tmp_path / path} rw\n" for path in mounts))
    monkeypatch.setattr(home, "ROOTS_CACHE", cache)
    monkeypatch.setattr(home, "MOUNTS", tmp_path / "mountinfo")
    environment = {"HOME": "/home/kiln"}
    notes = home.misplaced_cache(environment)
    assert len(notes) == (1 if note else 0)
    assert all(note in line for line in notes)
    assert environment.get("HF_HOME") == (str(cache) if "Using" in note else None)


@pytest.mark.parametrize("words", [[], ["--api-key", ""]])
def test_a_required_key_must_not_be_empty(executed, monkeypatch, capsys, words):
    monkeypatch.setenv("KILN_REQUIRE_API_KEY", "1")
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert entrypoint.main(["m", *words]) == 2
    assert "requires an API key" in capsys.readouterr().err


def test_a_required_key_may_be_in_a_config_file(executed, monkeypatch, tmp_path):
    monkeypatch.setenv("KILN_REQUIRE_API_KEY", "1")
    (tmp_path / "team.yaml").write_text("api_key: [a, b]")
    assert entrypoint.main(["m", "--config", str(tmp_path / "team.yaml")]) == 0


@pytest.mark.parametrize(("words", "rust"), [(["--grpc"], "0"), (["--grpc-port=9"], "0"), ([], "1")])
def test_a_server_that_a_key_cannot_close_is_refused(executed, monkeypatch, capsys, words, rust):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", rust)
    assert entrypoint.main(["m", "--api-key=k", *words]) == 2
    assert "cannot close" in capsys.readouterr().err


def test_a_key_chooses_the_python_frontend(executed, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "auto")
    entrypoint.main(["m", "--api-key=k"])
    [(_, _, environment)] = executed
    assert environment["VLLM_USE_RUST_FRONTEND"] == "0"


def test_a_key_is_refused_if_its_guard_is_not_installed(executed, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "vllm_kiln_plugin.startup")
    assert entrypoint.main(["m", "--api-key=k"]) == 3
    assert "vllm_kiln_plugin.pth" in capsys.readouterr().err
