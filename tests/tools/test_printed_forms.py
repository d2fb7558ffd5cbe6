"""What `serve --print` writes, as a real shell and Compose read it."""

import csv
import subprocess

import pytest
import yaml

from support.printed_forms import AWKWARD, no_keys, printed, values

__all__ = ["no_keys", "printed"]  # Fixtures.
pytestmark = pytest.mark.usefixtures("host")


def test_text_stays_text_in_a_shell(kiln, tmp_path):
    folder = tmp_path / 'a,b "$c'
    folder.mkdir(mode=0o755)
    (folder / "config.json").touch(0o644)
    line = kiln("serve", "--device=cpu", "--model", folder, "--print=docker", "--", "--x", *AWKWARD).out
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {line}"], text=True).split("\0")[:-1]
    assert words[-4:] == AWKWARD
    assert f"source={folder}" in next(csv.reader(values(words, "--mount")))


@pytest.mark.parametrize("device", ["mlu370", "vacc", "ascend910b", "cuda", "rocm", "gaudi", "hygon"])
def test_compose_accepts_the_file(printed, tmp_path, device):
    file = tmp_path / "compose.yaml"
    file.write_text(printed("compose", device, "--cards", "0,1", "--", "--x", *AWKWARD))
    result = subprocess.run(["docker-compose", "-f", file, "config"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (service,) = yaml.safe_load(result.stdout)["services"].values()
    assert [word.replace("$$", "$") for word in service["command"][-4:]] == AWKWARD


@pytest.mark.parametrize(
    ("before", "started"), [("", ""), ("VLLM_API_KEY=", ""), ("VLLM_API_KEY=k3y", "k3y\n")]
)
def test_a_run_line_for_the_network_runs_only_with_a_key(kiln, tmp_path, before, started):
    line = kiln("serve", "--device=cpu", "--model=a/b", "--print=docker", "--host=0.0.0.0").out
    (tmp_path / "docker").write_text('#!/bin/sh\necho "$VLLM_API_KEY"\n')
    (tmp_path / "docker").chmod(0o755)
    command = ["/bin/sh", "-c", f"{before}\n{line}"]
    result = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.stdout == started
