"""vLLM from a tree, a git ref or an address, and a user's own patches of both kinds, in real builds."""

import subprocess

from support.devices import run_kiln, run_python
from support.engine import build
from support.mirror import vllm_tree, wheel

SHOW = "import importlib.metadata as m, vllm.timeouts as t; print(m.version('vllm'), t.READ)"
RUNTIME_PATCH = """
from vllm_kiln_plugin.runtime import PatchSet

patch = PatchSet(reason="Wait longer")


@patch.wrap("vllm.timeouts:deadline", signature="(now)")
def later(original, now):
    return original(now) + 100
"""


def tree(read, parameters="now"):
    timeouts = f"READ = {read}\n\n\ndef deadline({parameters}):\n    return now + READ\n"
    return {**vllm_tree(["kiln-fixture-web"]), "vllm/timeouts.py": timeouts}


def test_tracked_tree_builds_with_a_runtime_patch_until_its_target_changes(images):
    def save(files):
        text = 'extends = "fixture"\nvllm = { source = { path = "tree" }, patches = ["later.py"] }'
        images.add(
            "tracked", text, {"later.py": RUNTIME_PATCH, **{f"tree/{name}": files[name] for name in files}}
        )

    save(tree(7))
    _, image = build(images, "tracked", "--no-smoke")
    assert run_python(image["id"], f"{SHOW}; print(t.deadline(1))").split() == ["0.32.0+stub", "7", "108"]

    save(tree(7, "now, *, strict=False"))
    output, _ = build(images, "tracked", "--no-smoke", "--locked", expect=4)
    for expected in ("do not fit", "vllm.timeouts:deadline", "(now)", "(now, *, strict)"):
        assert expected in output
    assert "Build the" not in output


def test_clone_with_no_tags_reports_the_declared_version_and_stays_at_its_locked_commit(images, tmp_path):
    def commit(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        for words in ("init -q -b main", "add .", "-c user.name=test -c user.email= commit -q -m Change"):
            subprocess.run(["git", *words.split()], cwd=tmp_path, check=True)

    commit(tree(8))
    images.add(
        "cloned", f'extends = "fixture"\nvllm.source = {{ git = "{tmp_path.as_uri()}", ref = "main" }}'
    )
    lock = ("lock", "--images", images, "--device", "cloned")
    run_kiln(*lock)
    commit(tree(9))
    _, image = build(images, "cloned", "--no-smoke", "--locked")
    assert run_python(image["id"], SHOW) == "0.32.0+stub 8"

    pinned = (images.path / "cloned/linux-amd64.lock").read_text()
    run_kiln(*lock, "--upgrade-package", "vllm")
    assert (images.path / "cloned/linux-amd64.lock").read_text() != pinned
    assert str(tmp_path) not in pinned


def test_wheel_by_address_on_the_command_line_changes_no_lock(images, mirror):
    files = {"vllm/__init__.py": "", "vllm/timeouts.py": "READ = 11\n"}
    name, mirror.files[name] = wheel("vllm", "0.32.0+theirs", ["kiln-fixture-web"], files)
    lock = (images.path / "fixture/linux-amd64.lock").read_text()
    images.add("fetched", 'extends = "fixture"')
    source = f"https://{mirror.host}/files/{name}"
    _, image = build(images, "fetched", "--no-smoke", "--vllm-source", source, env={"CI": "true"})
    assert run_python(image["id"], SHOW) == "0.32.0+theirs 11"
    assert (images.path / "fixture/linux-amd64.lock").read_text() == lock
    assert not list((images.path / "fetched").glob("*.lock"))
