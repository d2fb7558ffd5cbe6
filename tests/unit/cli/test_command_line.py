import errno
import os
from pathlib import Path

import pytest
from docker.errors import DockerException

from support.site import cache_folder
from vllm_kiln._util.files import replacing
from vllm_kiln._util.masking import redact, redact_arguments
from vllm_kiln.api.planning import explained
from vllm_kiln.engine.client import explain_engine_error
from vllm_kiln.in_image.compile_bytecode import available_memory, job_count
from vllm_kiln.site.settings import Settings, load_settings


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", "--device cpu"),
        ("biuld --device cpu", "Did you mean 'build'?"),
        ("--device cpuu", "Did you mean 'cpu'?"),
        ("--device cpu --no-smok", "Did you mean '--no-smoke'?"),
        ("--device cpu --timeout nan", "positive number"),
        ("--device cpu --platform windows/amd64", "linux/amd64"),
        ("--device cpu --images nowhere", "no such folder"),
        ("--device cpu --no-smoke --require cpu", "needs the smoke test"),
        ("list -- --port 1", "passes no arguments"),
    ],
)
def test_bad_usage_exits_2_with_a_remedy(kiln, words, expected):
    outcome = kiln(*words.split())
    assert outcome.code == 2
    assert expected in outcome.err


def test_no_engine_exits_3_but_a_dry_run_needs_none(kiln):
    outcome = kiln("--device", "cpu")
    assert outcome.code == 3
    assert "Start Docker" in outcome.err
    assert "would build vLLM 0.32.0" in kiln("--device", "CPU", "--dry-run").out


def test_malformed_patch_is_refused_before_any_build(kiln, images):
    images.add("mine", 'extends = "cpu"\nvllm.patches = ["x.patch"]', {"x.patch": "not a diff\n"})
    outcome = kiln("--images", images, "--device", "mine")
    assert outcome.code == 2
    assert "x.patch" in outcome.err


def test_full_disk_and_closed_socket_are_explained():
    full = explained(OSError(errno.ENOSPC, "No space left on device"), cache_folder())
    closed = explain_engine_error(DockerException("('Connection aborted.', PermissionError(13, 'denied'))"))
    assert (full.exit_code, closed.exit_code) == (3, 3)
    assert "KILN_CACHE_DIR" in full.remedy
    assert "docker group" in closed.remedy


def test_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def write_half():
        with replacing(tmp_path / "lock") as partial:
            partial.write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "lock").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_jobs_follow_the_containers_memory(tmp_path):
    for name, text in {
        "proc/meminfo": "MemAvailable: 64000000 kB\n",
        "sys/fs/cgroup/memory.max": "7000000000",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert job_count(3_000_000_000, 64, available_memory(tmp_path)) == 2
    assert job_count(3_000_000_000, 64, 1) == 1


def test_secrets_are_masked():
    assert redact("see https://me:p@ss@host/simple") == "see https://****@host/simple"
    assert redact_arguments(["--api-key", "first-key", "--max-tokens", "5"]) == [
        "--api-key",
        "****",
        "--max-tokens",
        "5",
    ]
    assert redact("the key first-key was refused") == "the key **** was refused"


def test_kiln_toml_is_over_variables_which_are_over_files(tmp_path):
    (tmp_path / "uv.toml").write_text('[[index]]\nurl = "https://file.example"\ndefault = true\n')
    assert load_settings(os.environ, tmp_path).python_index == "https://file.example"
    os.environ["PIP_INDEX_URL"] = "https://variable.example"
    assert load_settings(os.environ, tmp_path).python_index == "https://variable.example"
    Path(os.environ["KILN_CONFIG"]).write_text('mirrors.python = "https://site.example"')
    assert load_settings(os.environ, tmp_path).python_index == "https://site.example"


def test_bad_kiln_toml_lists_each_problem(kiln):
    Path(os.environ["KILN_CONFIG"]).write_text('proxi = "x"\n[mirrors]\npython = "mirror.example"\n')
    outcome = kiln("--device", "cpu")
    assert outcome.code == 2
    assert "Did you mean 'proxy'?" in outcome.err
    assert "mirrors.python: must start with https://" in outcome.err


def test_registry_rewrites_match_whole_segments():
    site = Settings(registries={"docker.io": "hub.example", "quay.example/team": "mirror.example/t/"})
    assert site.pull_reference("debian:trixie") == "hub.example/library/debian:trixie"
    assert site.pull_reference("quay.example/team/x:1") == "mirror.example/t/x:1"
    assert site.pull_reference("quay.example/teams/x:1") == "quay.example/teams/x:1"
