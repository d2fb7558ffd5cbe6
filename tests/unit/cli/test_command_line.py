import errno
import os
import re
from pathlib import Path

import pytest
from docker.errors import DockerException

from support.devices import CPU_VLLM
from support.site import cache_folder
from vllm_kiln.cli.parser import build_parser
from vllm_kiln.commands.workspace import explained
from vllm_kiln.engine.client import explain_engine_error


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
    assert f"would build vLLM {CPU_VLLM}" in kiln("--device", "CPU", "--dry-run").out


def test_malformed_patch_is_refused_before_any_build(kiln, images):
    images.add("mine", 'extends = "cpu"\nvllm.patches = ["x.patch"]', {"x.patch": "not a diff\n"})
    outcome = kiln("--images", images, "--device", "mine")
    assert outcome.code == 2
    assert "x.patch" in outcome.err


def test_full_disk_and_closed_socket_are_explained():
    full = explained(OSError(errno.ENOSPC, "No space left on device"), cache_folder())
    closed = explain_engine_error(DockerException("('Connection aborted.', PermissionError(13, 'denied'))"))
    assert full.exit_code == 3
    assert closed.exit_code == 3
    assert "KILN_CACHE_DIR" in full.remedy
    assert "docker group" in closed.remedy


def test_bad_kiln_toml_lists_each_problem(kiln):
    Path(os.environ["KILN_CONFIG"]).write_text('proxi = "x"\n[mirrors]\npython = "mirror.example"\n')
    outcome = kiln("--device", "cpu")
    assert outcome.code == 2
    assert "Did you mean 'proxy'?" in outcome.err
    assert "mirrors.python: must start with https://" in outcome.err


def test_help_lists_every_command_under_a_task():
    parser, verbs = build_parser("vllm-kiln")
    groups = re.findall(r"(?m)^[A-Z].*:\n((?:  [a-z]+ .*\n)+)", parser.format_help())
    assert len(groups) > 1
    assert [line.split()[0] for group in groups for line in group.splitlines()] == list(verbs)
