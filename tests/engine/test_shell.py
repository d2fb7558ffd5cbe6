"""`shell`, and the builds that `--build` makes for it."""

import json
import os
import pty
import subprocess

from support.devices import KILN, docker, run_kiln
from support.engine import build, built_layers, never_built_patch
from support.mirror import vllm_tree

READ = ("python", "-c", "from vllm.timeouts import READ; print('READ', READ)")
DEVICE = """
    extends = "fixture"
    vllm.patches = ["a.patch"]
    serve.start_scripts = ["start.sh"]
    env = { TEAM = "/opt/team", PATH = "${PATH}:${TEAM}/bin", TEXT = '$${TEAM} "$5" \\d${ABSENT:-!}' }
"""


def shell(images, device, *words, **options):
    return run_kiln("shell", "--images", images, "--device", device, *words, **options)


def test_a_command_has_the_variables_the_folder_and_the_newest_patch(images, tmp_path):
    patch, first = never_built_patch()
    images.add("shelled", DEVICE, {"a.patch": patch, "start.sh": "export STARTED=yes$1"})
    assert "Build it with" in shell(images, "shelled", expect=3)
    assert f"READ {first}" in shell(images, "shelled", "--build", "--", *READ)

    script = 'echo "$STARTED ${PATH##*:} $TEXT" > out; cat >> out; exit 7'
    shell(images, "shelled", "--", "sh", "-c", script, cwd=tmp_path, input="typed", expect=7)
    assert (tmp_path / "out").read_text() == 'yes /opt/team/bin ${TEAM} "$5" \\d!\ntyped'
    assert (tmp_path / "out").stat().st_uid == os.getuid()

    patch, second = never_built_patch()
    images.add("shelled", DEVICE, {"a.patch": patch})
    stale = shell(images, "shelled", "--", *READ)
    assert f"READ {first}" in stale
    assert "Add --build" in stale
    assert f"READ {second}" in shell(images, "shelled", "--build", "--", *READ)
    assert not docker("ps", "--all", "--quiet", "--filter=label=io.vllm-kiln.device=shelled")


def test_with_no_command_a_terminal_gets_bash(images):
    ours, theirs = pty.openpty()
    command = [*KILN, "shell", "--images", images, "--device=fixture"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.write(ours, b"[[ -t 0 && $- = *i* ]] && exit 9 || exit 1\n")
        assert process.wait(timeout=120) == 9
    os.close(ours)
    os.close(theirs)


def test_a_device_whose_card_is_absent_still_gets_a_shell(images):
    hardware = 'hardware = { name = "Fake card", card_nodes = ["/dev/fake{n}"] }'
    images.add("cardless", f'extends = "fixture"\n{hardware}')
    words = ("--image", "vllm-kiln/fixture:latest")
    assert "gets no accelerator" in shell(images, "cardless", *words, "--", "true")
    assert "this host has none" in shell(images, "cardless", *words, "--cards=1", "--", "true", expect=3)


def test_an_edit_to_a_tree_goes_on_top_and_is_never_the_last_build(images):
    def save(name, text):
        images.add("edited", 'extends = "fixture"\nvllm.source.path = "tree"', {f"tree/{name}": text})

    for name, text in vllm_tree(["kiln-fixture-web"]).items():
        save(name, text)
    assert "READ 2" in shell(images, "edited", "--build", "--", *READ)
    latest = docker("inspect", "--format={{.Id}}", "vllm-kiln/edited:latest")

    _, value = never_built_patch()
    save("vllm/timeouts.py", f"READ = {value}\n")
    output = shell(images, "edited", "--build", "--", *READ)
    assert f"READ {value}" in output
    assert built_layers(output) == ["edits"]
    assert docker("inspect", "--format={{.Id}}", "vllm-kiln/edited:latest") == latest

    save("vllm/new.py", "")
    assert built_layers(shell(images, "edited", "--build", "--", *READ))[0] == "vllm"


def test_a_builder_expands_the_variables_alike(images):
    images.add("expanded", DEVICE, {"a.patch": never_built_patch()[0], "start.sh": ""})
    found = []
    for engine in ("auto", "buildkit"):
        _, image = build(images, "expanded", "--no-smoke", f"--engine={engine}")
        found.append(sorted(json.loads(docker("inspect", "--format={{json .Config.Env}}", image["id"]))))
    assert found[0] == found[1]
