import pytest
import yaml

from support.printed_forms import AWKWARD, no_keys, printed, values
from vllm_kiln.devices.catalog import Catalog

__all__ = ["no_keys", "printed"]  # Fixtures.
pytestmark = pytest.mark.usefixtures("host")


def pod(text):
    return next(yaml.safe_load_all(text))["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("device", "flag", "expected"),
    [
        ("ascend910b", "--device", ["/dev/davinci2", "/dev/davinci3", "/dev/davinci_manager"]),
        ("ascend910b", "-e", ["ASCEND_RT_VISIBLE_DEVICES=0,1"]),
        ("mlu370", "-e", ["MLU_VISIBLE_DEVICES=0,1"]),
        ("mlu370", "--ulimit", ["memlock=-1:-1"]),
        ("vacc", "-e", ["VACC_VISIBLE_DEVICES=2,3"]),
        ("rocm", "-e", ["HIP_VISIBLE_DEVICES=2,3"]),
        ("cuda", "--gpus", ['"device=2,3"']),
    ],
)
def test_cards_are_numbered_as_the_container_sees_them(printed, device, flag, expected):
    words = printed("docker", device, "--cards", "3,2")
    assert set(expected) <= set(values(words, flag))
    assert values(words, "--tensor-parallel-size") == ["2"]
    assert values(words, "-p") == ["127.0.0.1:8000:8000"]
    assert ("--privileged" in words) == (device == "vacc")


def test_optional_nodes_are_passed_where_they_exist(printed, host):
    host.install("mlu370", "cabc:0370", cards=[4, 10])
    host.add("/dev/cambricon_ipcm4")
    words = printed("docker", "mlu370", "--", "-tp", "2")
    nodes = ["dev4", "ipcm4", "dev10", "ctl"]
    assert values(words, "--device") == [f"/dev/cambricon_{node}" for node in nodes]
    assert "--tensor-parallel-size" not in words


def test_tensor_parallelism_leaves_room_for_a_pipeline(printed):
    words = printed("docker", "cuda", "--cards", "0,1,2,3", "--", "-pp", "2")
    assert values(words, "--tensor-parallel-size") == ["2"]


def test_a_rehearsal_gets_no_card(printed):
    words = printed("docker", "mlu370", "--rehearse", "--host", "::1", "--port", "81")
    assert words[-2:] == ["vllm-kiln/mlu370-rehearsal:latest", "org/name"]
    assert values(words, "--device") == []
    assert values(words, "-p") == ["[::1]:81:8000"]


@pytest.mark.parametrize("form", ["docker", "compose", "k8s"])
@pytest.mark.parametrize(
    "key", ["--api_key k3y", "--api-k k3y", "--api_ke=k3y", "--hf-tok k3y", "--hf_t=k3y"]
)
def test_secrets_go_by_name(kiln, monkeypatch, form, key):
    monkeypatch.setenv("HF_TOKEN", "hf_hidden")
    outcome = kiln("serve", "--device=cpu", "--model=a/b", "--print", form, "--", *key.split(), "--seed", "1")
    assert not any(secret in outcome.out + outcome.err for secret in ("hf_hidden", "k3y"))
    assert all(word in outcome.out for word in ("HF_TOKEN", "VLLM_API_KEY", "--seed"))


def test_a_flag_and_its_value_in_one_argument_are_refused_unprinted(kiln):
    outcome = kiln("serve", "--device=cpu", "--model=a/b", "--print=docker", "--", "--api-key k3y")
    assert outcome.code == 2
    assert "Split them" in outcome.err
    assert "k3y" not in outcome.err


def test_a_config_file_is_mounted_and_counts_as_flags_do(printed, tmp_path):
    config = tmp_path / "team.yml"
    config.write_text("{tensor_parallel_size: 2, port: 9000, api-key: [k3y]}")
    config.chmod(0o644)
    words = printed("docker", "cuda", "--", f"--config={config}")
    assert values(words, "--gpus") == ['"device=0,1"']
    assert values(words, "-p") == ["127.0.0.1:8000:9000"]
    assert values(words, "--mount") == [f"type=bind,source={config},target={words[-1]},readonly"]
    assert "k3y" not in " ".join(words)


def test_a_pod_listens_on_ipv6_if_asked(printed):
    assert pod(printed("k8s", "cpu", "--host", "::"))["containers"][0]["args"][-2:] == ["--host", "::"]
    assert "--host" not in printed("k8s", "cpu")


def test_a_broken_model_is_refused_before_the_engine_is_asked(kiln, tmp_path):
    (tmp_path / "config.json").touch(0o644)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "m.gguf").touch(0o644)
    for model, options, code, message in (
        (tmp_path, [], 2, "git lfs pull"),
        (tmp_path, ["--print=docker"], 0, "git lfs pull"),
        (tmp_path / "m.gguf", [], 2, "GGUF"),
    ):
        outcome = kiln("serve", "--device=cpu", "--model", model, *options)
        assert outcome.code == code
        assert message in outcome.err


def test_a_hubs_cache_is_mounted_through_its_links(printed, tmp_path):
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "blob").touch(0o644)
    (tmp_path / "snapshot/config.json").symlink_to("../blob")
    (mount,) = values(printed("docker", "cpu", model=tmp_path / "snapshot"), "--mount")
    assert f"source={tmp_path}/blob,target=/model/config.json" in mount


@pytest.mark.parametrize("device", Catalog().names())
def test_a_pod_asks_for_its_cards_and_keeps_text_as_text(printed, device):
    hardware = Catalog().load(device).spec.hardware
    cards = ["--cards", "2,3"] if hardware.has_cards else []
    text = printed("k8s", device, *cards, "--", "--api-key=k", "--x", *AWKWARD, model="/srv/models/mine")
    (container,) = pod(text)["containers"]
    assert container["args"][-4:] == ["$$HOME $${x:-y} $$(PATH) $$$$", *AWKWARD[1:]]
    assert all(f'- "{word}"' in text for word in AWKWARD[2:])
    requests = {"cpu": "2", "memory": "8Gi"}
    limits = {hardware.kubernetes_resource: 2} if cards else requests
    assert container["resources"] == {"requests": requests, "limits": limits}
    assert {"startupProbe", "readinessProbe", "livenessProbe"} < set(container)
    variables = {variable["name"]: variable for variable in container["env"]}
    assert hardware.visible_variable not in variables
    assert variables["VLLM_API_KEY"]["valueFrom"]["secretKeyRef"]["optional"] is False


def test_a_pod_on_a_cpu_is_limited_to_what_it_asks_for(printed):
    (container,) = pod(printed("k8s", "cpu", "--memory=4Gi", "--cpus=3"))["containers"]
    assert container["resources"]["limits"] == {"cpu": "3", "memory": "4Gi"}


def test_an_image_with_its_own_model_is_given_none(kiln, images):
    images.add("baked", 'extends = "cpu"\nserve.model = "org/baked"')
    words = ("serve", "--images", images, "--device=baked", "--print=k8s", "--", "--seed=1")
    assert pod(kiln(*words).out)["containers"][0]["args"] == ["--seed=1"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--device cpu --cards 0", "Leave --cards out"),
        ("--device cuda --cards 0,0", "twice"),
        ("--device cuda --cards a", "such as 0,1"),
        ("--device cuda --cards 0 -- -tp 2", "2 workers, but --cards names 1"),
        ("--device cuda -- -tp x", "whole number"),
        ("--device mlu*", "several devices"),
        ("--device cpu --port 70000", "not a port"),
        ("--device cpu --host example", "not an IP address"),
        ("--device cpu --image=--privileged", "not an image reference"),
        ("--device cpu --model ./absent", "neither an existing folder"),
        ("--device cpu -- --port 1", "serve's own"),
        ("--device cpu -- --por=1", "serve's own"),
        ("--device cpu -- --api-key first-key second-key", "exactly one value"),
    ],
)
def test_bad_usage(kiln, words, message):
    outcome = kiln("serve", "--model", "a/b", "--print", "docker", *words.split())
    assert outcome.code == 2
    assert outcome.out == ""
    assert message in outcome.err


def test_a_model_mirror_serves_the_containers_whole_download(kiln, host, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    words = ("serve", "--device=cpu", "--model=org/name", "--print=docker")
    assert "XET" not in kiln(*words).out
    monkeypatch.setenv("HF_ENDPOINT", "https://models.example")
    assert "-e HF_HUB_DISABLE_XET=1" in kiln(*words).out
