import json
from dataclasses import replace

import pytest

from support.site import locker, this_site
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.building.hotfix import HotfixBase, hotfix_plan
from vllm_kiln.devices.variants import with_base_image
from vllm_kiln.engine.client import Image
from vllm_kiln.errors import BuildError
from vllm_kiln.locking.lock_file import BasePin, Lock
from vllm_kiln.planning.document import device_document
from vllm_kiln.planning.input_digests import input_digests
from vllm_kiln.planning.plan import plan_image

AMD64 = parse_platform("amd64")


def test_only_the_users_own_new_variables_bar_a_hotfix(images):
    def hotfix(text):
        images.add("mine", f'extends = "cuda"\nenv.TZ = "UTC"\n{text}')
        device = images.load("mine")
        document = device_document(device)
        document["spec"]["env"] = {"TZ": "UTC"}
        image = Image("old", "sha256:1", 1, "linux/amd64", {}, ())
        released = HotfixBase(image, document, locker(device).state().lock, None)
        return hotfix_plan(plan_image(device, AMD64), released, this_site(), locked=True)

    recorded = json.loads(hotfix("").layers[-1].files["device.json"])
    assert recorded["spec"]["env"] == {"TZ": "UTC"}
    with pytest.raises(BuildError, match=r"in: env.CUDA_HOME, env.MINE\."):
        hotfix('env.MINE = "1"\nenv.CUDA_HOME = "/opt/mine"')


def test_a_release_of_cuda_from_before_its_toolkit_takes_a_hotfix_and_stays_as_it_was(images):
    device = images.load("cuda")
    document = device_document(device)
    spec = document["spec"]
    del spec["env"]["CUDA_HOME"], spec["python"]["setup_scripts"]
    spec["env"].update(VLLM_ALLREDUCE_USE_FLASHINFER="0", VLLM_USE_DEEP_GEMM="0")
    spec["vllm"]["patches"].append("attention-without-nvcc")
    document["source_patches"].append("attention-without-nvcc")
    document["patches"].append({"id": "attention-without-nvcc", "file": "a.patch", "sha256": "0" * 64})
    image = Image("old", "sha256:1", 1, "linux/amd64", {}, ())
    released = HotfixBase(image, document, locker(device).state().lock, None)
    plan = hotfix_plan(plan_image(device, AMD64), released, this_site(), locked=True)
    recorded = json.loads(plan.layers[-1].files["device.json"])
    assert recorded["spec"]["env"] == spec["env"]
    assert recorded["spec"]["vllm"] == spec["vllm"]
    assert recorded["spec"]["python"]["setup_scripts"] == []
    assert recorded["source_patches"] == document["source_patches"]
    assert recorded["patches"] == document["patches"]


def test_a_release_from_before_a_built_in_script_and_mount_takes_a_hotfix(images):
    device = images.load("ascend910b-toolkit")
    document = device_document(device)
    del document["spec"]["steps"][-1], document["spec"]["hardware"]["mounts"][-1]
    lock = Lock(
        inputs=locker(device).state().inputs, base={"python": "3.12", "glibc": "2.35", "packages": {}}
    )
    released = HotfixBase(Image("old", "sha256:1", 1, "linux/amd64", {}, ()), document, lock, None)
    plan = hotfix_plan(plan_image(device, AMD64), released, this_site(), locked=True)
    recorded = json.loads(plan.layers[-1].files["device.json"])["spec"]
    assert recorded["steps"] == document["spec"]["steps"]
    assert recorded["hardware"]["mounts"] == device.spec.hardware.mounts


TEAM = """
extends = "cpu"
template = "team.j2"
steps = [{ script = "setup.sh" }]
"""
TEAM_FILES = {"setup.sh": "echo one", "team.j2": "{% block after_vllm %}RUN one{% endblock %}"}


def release_of(images, name="mine"):
    device = images.load(name)
    inputs = plan_image(device, AMD64).inputs
    document = {**json.loads(json.dumps(inputs.document)), "input_digests": input_digests(inputs)}
    state = locker(device).state()
    lock = state.lock.model_copy(update={"inputs": state.inputs})
    return HotfixBase(Image("old", "sha256:1", 1, "linux/amd64", {}, ()), document, lock, None)


def recorded_by_hotfix(images, released, name="mine"):
    plan = hotfix_plan(plan_image(images.load(name), AMD64), released, this_site(), locked=True)
    return json.loads(plan.layers[-1].files["device.json"])


def without_digests(released):
    document = {key: value for key, value in released.document.items() if key != "input_digests"}
    return replace(released, document=document)


@pytest.mark.parametrize(
    ("more", "edits", "named"),
    [
        ("", {"setup.sh": "echo two"}, "the step setup.sh"),
        ("", {"team.j2": "{% block after_vllm %}RUN two{% endblock %}"}, "the template team.j2"),
        ('trim.drop = ["numpy/doc"]', {}, "trim"),
    ],
)
def test_an_edit_that_a_hotfix_cannot_apply_is_refused(images, more, edits, named):
    images.add("mine", TEAM, TEAM_FILES)
    released = release_of(images)
    assert recorded_by_hotfix(images, released)["input_digests"] == released.document["input_digests"]
    images.add("mine", TEAM + more, edits)
    with pytest.raises(BuildError, match=rf"differs from old in: {named}\."):
        recorded_by_hotfix(images, released)


@pytest.mark.parametrize(
    ("text", "edited", "changed"),
    [
        ('vllm.source.path = "tree"', "tree/vllm/a.py", ["the vLLM source tree"]),
        ('steps = [{ source = "tree" }]', "tree/vllm/a.py", ["the step tree"]),
        ('base.dockerfile = "Dockerfile"', "tree/vllm/a.py", ["base.dockerfile or what it copies"]),
        ('base.dockerfile = "Dockerfile"', "notes.txt", []),
    ],
)
def test_the_digests_follow_trees_and_what_a_dockerfile_copies(images, text, edited, changed):
    files = {"tree/setup.py": "", "tree/vllm/__init__.py": "", "Dockerfile": "FROM x\nCOPY tree /tree"}
    images.add("mine", f'extends = "cpu"\n{text}', {**files, edited: "one"})
    before = input_digests(plan_image(images.load("mine"), AMD64).inputs)
    images.add("mine", f'extends = "cpu"\n{text}\n# A comment.', {edited: "two"})
    after = input_digests(plan_image(images.load("mine"), AMD64).inputs)
    assert [name for name in after if after[name] != before[name]] == changed


def test_a_release_with_no_digests_is_refused_if_the_user_has_such_inputs(images):
    images.add("mine", TEAM, TEAM_FILES)
    with pytest.raises(BuildError, match=r"did not record the contents of the step setup.sh, the template"):
        recorded_by_hotfix(images, without_digests(release_of(images)))


def test_a_hotfix_claims_no_digests_that_its_release_lacks(images):
    images.add("mine", 'extends = "cpu"')
    assert "input_digests" not in recorded_by_hotfix(images, without_digests(release_of(images)))


def test_a_moved_os_package_is_refused(images):
    images.add("mine", 'extends = "cpu"')
    released = release_of(images)
    first, *others = released.lock.system.os_packages
    older = [first.model_copy(update={"version": "0.1"}), *others]
    system = released.lock.system.model_copy(update={"os_packages": older})
    released = replace(released, lock=released.lock.model_copy(update={"system": system}))
    with pytest.raises(BuildError, match=rf"The OS in .* {first.name} \(system\) 0.1 -> "):
        recorded_by_hotfix(images, released)


@pytest.mark.parametrize("known_by", ["digest", "id"])
def test_only_a_moved_pin_of_the_base_is_refused(images, known_by):
    folder = images.add("mine", 'base.image = "card:1"\nvllm = { version = "0.32.0", source = "base" }')
    device = images.load("mine")
    built_on = "sha256:" + "1" * 64
    image = Image("old", "sha256:1", 1, "linux/amd64", {"org.opencontainers.image.base.digest": built_on}, ())
    lock = Lock(
        inputs=locker(device).state().inputs, base={"python": "3.12", "glibc": "2.35", "packages": {}}
    )
    released = HotfixBase(image, plan_image(device, AMD64).inputs.document, lock, None)

    def pin(value):
        fields = {"image": "card:1", "id": "sha256:" + "0" * 64, known_by: value}
        (folder / "linux-amd64.base.json").write_text(BasePin(**fields).model_dump_json())

    pin(built_on)
    assert recorded_by_hotfix(images, released)["spec"]["base"]["image"] == "card:1"
    pin("sha256:" + "2" * 64)
    with pytest.raises(BuildError, match="The lock pins card:1 at sha256:222"):
        recorded_by_hotfix(images, released)


ON_A_CARD = 'base.image = "card:{}"\nvllm = {{ version = "0.32.0", source = "base" }}'


def release_on_a_base(device):
    inputs = plan_image(device, AMD64).inputs
    document = {**json.loads(json.dumps(inputs.document)), "input_digests": input_digests(inputs)}
    lock = Lock(
        inputs=locker(device).state().inputs, base={"python": "3.12", "glibc": "2.35", "packages": {}}
    )
    return HotfixBase(Image("old", "sha256:1", 1, "linux/amd64", {}, ()), document, lock, None)


def notes_of_hotfix(device, released):
    events = []
    hotfix_plan(plan_image(device, AMD64), released, this_site(events.append), locked=True)
    return str(events)


def test_another_name_in_base_image_is_refused(images):
    images.add("mine", ON_A_CARD.format(1))
    released = release_on_a_base(images.load("mine"))
    images.add("mine", ON_A_CARD.format(2))
    with pytest.raises(BuildError, match="old is built on card:1, and mine now names card:2"):
        recorded_by_hotfix(images, released)
    assert "now names card:2" in notes_of_hotfix(images.load("mine"), without_digests(released))


def test_another_os_image_is_refused(images):
    images.add("mine", 'extends = "cpu"')
    released = release_of(images)
    images.add("mine", 'extends = "cpu"\nbase.os_image = "hardened:1"')
    with pytest.raises(BuildError, match="mine now names hardened:1"):
        recorded_by_hotfix(images, released)


def test_a_base_from_the_command_line_need_not_be_given_again_and_cannot_change(images):
    images.add("mine", ON_A_CARD.format(1))
    device = images.load("mine")
    released = release_on_a_base(with_base_image(device, "loaded:1"))
    assert recorded_by_hotfix(images, released)["base_given"]
    with pytest.raises(BuildError, match="now names loaded:2"):
        notes_of_hotfix(with_base_image(device, "loaded:2"), released)


def test_a_newer_base_of_a_built_in_device_bars_no_hotfix(images):
    device = images.load("ascend910b-toolkit")
    released = release_on_a_base(device)
    released.document["spec"]["base"]["image"] = "older:1"
    assert "old is built on older:1" in notes_of_hotfix(device, released)
