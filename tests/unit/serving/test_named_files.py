"""The files that a server's flags name: in the image, on this machine, or in a --config file."""

import pytest
import yaml

from support.printed_forms import no_keys, printed, values

__all__ = ["no_keys", "printed"]  # Fixtures.
pytestmark = pytest.mark.usefixtures("host")
RECIPE = 'extends = "cuda"\nfiles."/etc/vllm/recipe.yaml" = "recipe.yaml"\n'
WITH_RECIPE = RECIPE + 'serve.args = ["--config", "/etc/vllm/recipe.yaml"]'


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def add(name, text):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o644)
        return tmp_path / name

    return add


def of_kind(kind, text):
    (document,) = (document for document in yaml.safe_load_all(text) if document["kind"] == kind)
    return document


def container_in(text):
    return of_kind("Deployment", text)["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("text", "words"), [(WITH_RECIPE, ()), (RECIPE, ("--", "--config", "/etc/vllm/recipe.yaml"))]
)
def test_a_config_file_in_the_image_decides_the_cards(printed, images, text, words):
    images.add("mine", text, {"recipe.yaml": "tensor-parallel-size: 2"})
    (service,) = yaml.safe_load(printed("compose", "mine", "--images", images, *words))["services"].values()
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["0", "1"]
    assert container_in(printed("k8s", "mine", "--images", images, *words))["resources"]["limits"] == {
        "nvidia.com/gpu": 2
    }


def test_a_config_file_that_cannot_be_read_here_is_pointed_out(kiln):
    outcome = kiln(
        "serve", "--device=cuda", "--model=a/b", "--print=docker", "--", "--config=/in/the/base.yaml"
    )
    assert "If it asks for several cards, give --cards" in outcome.err


def test_a_config_file_may_name_the_model(kiln, write):
    write("team.yaml", "model: org/from-the-file")
    outcome = kiln("serve", "--device=cpu", "--print=docker", "--", "--config", "team.yaml")
    assert outcome.out.split()[-3:] == ["org/from-the-file", "--config", "/etc/vllm-config.yaml"]


@pytest.mark.parametrize("words", [("--chat-template", "./chat.jinja"), ("--config", "team.yaml")])
def test_a_template_on_this_machine_is_mounted(printed, write, words):
    template = write("chat.jinja", "{{ messages }}")
    write("team.yaml", "chat_template: chat.jinja")
    line = printed("docker", "cpu", "--", *words)
    (target,) = values(line, "--chat-template")
    assert f"type=bind,source={template},target={target},readonly" in values(line, "--mount")


def test_a_template_that_is_text_stays_text(printed):
    assert printed("docker", "cpu", "--", "--chat-template", "{{ a }}" * 99)[-1] == "{{ a }}" * 99


def test_a_file_that_is_not_there_is_refused(kiln):
    outcome = kiln("serve", "--device=cpu", "--model=a/b", "--print=docker", "--", "--chat-template=./absent")
    assert outcome.code == 2
    assert "there is no such file" in outcome.err


def test_a_pod_gets_a_template_from_a_config_map_and_restarts_when_it_changes(printed, write):
    pods = []
    for text in ("first $(POD_IP)", "second"):
        write("chat.jinja", text)
        manifests = printed("k8s", "cpu", "--", "--chat-template", "./chat.jinja")
        assert of_kind("ConfigMap", manifests)["data"] == {"chat-template.jinja": text}
        assert "hostPath" not in manifests
        pods.append(of_kind("Deployment", manifests)["spec"]["template"])
    assert pods[0] != pods[1]


@pytest.mark.parametrize(
    ("flag", "name", "text"),
    [
        ("--config", "a.yaml", "api-key: s3cret-value"),
        ("--ssl-keyfile", "a.txt", "BEGIN PRIVATE KEY s3cret-value"),
    ],
)
def test_a_file_with_a_secret_is_never_printed(printed, write, flag, name, text):
    write(name, text)
    manifests = printed("k8s", "cpu", "--", flag, name)
    assert "s3cret-value" not in manifests
    assert "hostPath" in manifests


def test_the_cluster_fills_in_the_pods_address(kiln, images):
    text = 'env.VLLM_HOST_IP = "$(POD_IP)"\nserve.args = ["--served-model-name", "$(POD_NAME)"]'
    images.add("mine", f'extends = "cpu"\n{text}')
    words = ("--", "--data-parallel-address", "$(POD_IP):$(OTHER)")
    outcome = kiln("serve", "--images", images, "--device=mine", "--model=a/b", "--print=k8s", *words)
    container = container_in(outcome.out)
    assert container["args"][-3:] == ["$(POD_IP):$$(OTHER)", "--served-model-name", "$(POD_NAME)"]
    assert container["env"][:3] == [
        {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {"name": "VLLM_HOST_IP", "value": "$(POD_IP)"},
    ]
    assert "$(OTHER) stays text" in outcome.err
