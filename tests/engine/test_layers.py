"""The layers that the tool writes: what they hold, and when they are made again."""

import re
import subprocess
import time

from support.devices import KILN, docker, run_python
from support.engine import FIXTURE_DEVICE, FIXTURE_OS, build, built_layers, with_script
from support.random_changes import check_random_changes
from support.site import cache_folder


def layers_of(image):
    return docker("inspect", '--format={{join .RootFS.Layers " "}}', image["id"]).split()


def test_a_captured_layer_on_its_parent_gives_the_containers_own_tree(images, repo, tmp_path):
    check_random_changes(images, "fixture", repo, tmp_path)


def test_a_folder_that_replaces_a_folder_or_a_link_has_none_of_the_earlier_files(images):
    scripts = {
        "one.sh": "mkdir /opt/a; cd /opt/a; mkdir -p d real/inner; touch d/old real/inner/old; ln -s real link",
        "two.sh": "cd /opt/a; rm -r d link; mkdir -p d link/inner; touch d/new link/inner/new",
    }
    images.add(
        "replaced", 'extends = "fixture"\nsteps = [{ script = "one.sh" }, { script = "two.sh" }]', scripts
    )
    _, image = build(images, "replaced", "--no-smoke")
    code = "import os; print(os.listdir('/opt/a/d'), os.listdir('/opt/a/link/inner'))"
    assert run_python(image["id"], code) == "['new'] ['new']"


def test_another_os_leaves_the_layers_of_python_as_they_are(images, first_build):
    newer = f"{FIXTURE_OS}-newer"
    dockerfile = f"FROM {FIXTURE_OS}\nRUN echo updated > /etc/updated\n"
    subprocess.run(["docker", "build", "-q", "--tag", newer, "-"], input=dockerfile.encode(), check=True)
    images.add("updated", FIXTURE_DEVICE.replace(FIXTURE_OS, newer))
    output, image = build(images, "updated", "--no-smoke")
    # The stub of vLLM is built from source, so it is built again. It gives the same bytes.
    assert built_layers(output) == ["vllm", "plugin"]
    assert layers_of(image)[2:-1] == layers_of(first_build[1])[1:-1]


def test_bytecode_that_a_script_writes_is_valid_and_the_same_each_time(images):
    with_script(
        images, "compiled", "mkdir /opt/team; echo 'A = 1' > /opt/team/a.py; python -m compileall /opt/team"
    )
    _, image = build(images, "compiled", "--no-smoke")
    command = ("run", "--rm", "--network=none", "--workdir=/opt/team", "--entrypoint=sh", image["id"])
    assert "matches /opt/team/a.py" in docker(*command, "-c", "python -v -c 'import a' 2>&1")

    for result in cache_folder("layer-store", "steps").iterdir():
        if layers_of(image)[-3] in result.read_text():
            result.unlink()
    output, again = build(images, "compiled", "--no-smoke")
    assert built_layers(output) == ["step-1"]
    assert again["id"] == image["id"]


def test_what_a_script_writes_into_a_volume_of_the_image_is_kept(images):
    files = {
        "step.sh": "echo kept > /data/file",
        "volume.j2": "{% block after_base %}VOLUME /data{% endblock %}",
    }
    keys = 'template = "volume.j2"\nsteps = [{ script = "step.sh" }]'
    images.add(
        "volume", f'extends = "fixture"\n{keys}', {**files, "step.sh": f"mkdir /data; {files['step.sh']}"}
    )
    _, image = build(images, "volume", "--no-smoke")
    assert docker("inspect", "--format={{json .Config.Volumes}}", image["id"]) == '{"/data":{}}'
    assert run_python(image["id"], "print(open('/data/file').read())") == "kept"


def test_a_file_that_a_layer_would_take_for_a_removal_is_refused(images):
    with_script(images, "whiteout", "touch /opt/.wh.conda")
    output, _ = build(images, "whiteout", "--no-smoke", expect=4)
    assert "/opt/.wh.conda" in output  # fuse-overlayfs refuses it even before the tool does.


def test_a_killed_build_leaves_nothing_that_the_next_one_trusts(images):
    word = f"started-{time.time_ns()}"
    with_script(images, "killed", f"echo whole > /opt/file; echo {word}; sleep 4")
    with subprocess.Popen([*KILN, "--images", images, "--device=killed", "--no-smoke"]) as tool:
        while tool.poll() is None:
            if any(word in log.read_text() for log in cache_folder("logs", "killed").iterdir()):
                tool.kill()
            time.sleep(0.1)
    assert tool.returncode == -9
    output, image = build(images, "killed", "--no-smoke")
    assert built_layers(output)[0] == "step-1"
    assert run_python(image["id"], "print(open('/opt/file').read())") == "whole"
    assert not re.search("before-step-1", docker("ps", "--all", "--format={{.Image}}"))


def test_setup_scripts_run_after_the_steps_with_no_network_and_a_child_keeps_its_parents(images):
    first = {"first.sh": "echo $(ls /sys/class/net) >> /opt/order"}
    images.add("set-up", 'extends = "fixture"\npython.setup_scripts = ["first.sh"]', first)
    text = 'extends = "set-up"\nsteps = [{ script = "step.sh" }]\npython.setup_scripts = ["second.sh"]'
    scripts = {"step.sh": "echo step >> /opt/order", "second.sh": "echo second >> /opt/order"}
    images.add("set-up-more", text, scripts)
    _, image = build(images, "set-up-more", "--no-smoke")
    assert run_python(image["id"], "print(open('/opt/order').read())").splitlines() == [
        "step",
        "lo",
        "second",
    ]
