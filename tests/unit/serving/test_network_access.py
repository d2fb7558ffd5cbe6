"""Nothing that `serve` starts or prints is open to other machines, or reports usage, unless the user asks."""

from types import SimpleNamespace

import pytest
import yaml

from support.printed_forms import no_keys, printed, values
from vllm_kiln import Kiln, UsageError
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.engine.client import Image
from vllm_kiln.serving import starting
from vllm_kiln.serving.model_source import ModelSource
from vllm_kiln.serving.service import Request

__all__ = ["no_keys", "printed"]  # Fixtures.
pytestmark = pytest.mark.usefixtures("host")
SERVE = ("serve", "--device=cpu", "--model=a/b")


def pod_variables(text):
    (container,) = next(yaml.safe_load_all(text))["spec"]["template"]["spec"]["containers"]
    return {variable["name"]: variable for variable in container["env"]}


def compose_variables(text):
    (service,) = yaml.safe_load(text)["services"].values()
    return service["environment"]


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_serve_refuses_the_network_without_a_key(kiln, monkeypatch, address):
    monkeypatch.setenv("VLLM_API_KEY", "")
    outcome = kiln(*SERVE, "--host", address)
    assert outcome.code == 2
    assert "--allow-no-key" in outcome.err


@pytest.fixture
def image_to_serve(monkeypatch):
    """Ask for an image with the given labels, on a stand-in engine."""
    device = Catalog([]).load("cpu")
    monkeypatch.setattr(starting, "read_manifest", lambda engine, image: SimpleNamespace(spec=device.spec))

    def ask(labels, host, allow_no_key=False):
        image = Image("team/vllm:1", "sha256:1", 1, "linux/amd64", labels, ())
        engine = SimpleNamespace(platform=image.platform)
        request = Request(device, image.reference, ModelSource("m"), (), host, 8000, (), allow_no_key, None)
        starting.check_image(engine, image, request)
        return image

    return ask


def test_an_older_image_is_not_served_on_the_network(image_to_serve):
    with pytest.raises(UsageError, match="/invocations"):
        image_to_serve({}, "0.0.0.0")


@pytest.mark.parametrize(
    ("labels", "address", "allow_no_key"),
    [
        ({}, "0.0.0.0", True),
        ({}, "127.0.0.1", False),
        ({"io.vllm-kiln.api-key": "all-routes"}, "0.0.0.0", False),
    ],
)
def test_an_image_is_served_if_it_is_closed_or_the_user_allows_it(
    image_to_serve, labels, address, allow_no_key
):
    assert image_to_serve(labels, address, allow_no_key).reference == "team/vllm:1"


def test_a_pod_requires_a_key(kiln):
    outcome = kiln(*SERVE, "--print=k8s")
    variables = pod_variables(outcome.out)
    assert variables["VLLM_API_KEY"]["valueFrom"]["secretKeyRef"]["optional"] is False
    assert variables["KILN_REQUIRE_API_KEY"]["value"] == "1"
    assert "kubectl create secret generic kiln-cpu" in outcome.err


def test_a_pod_may_be_open_if_the_user_says_so(kiln):
    outcome = kiln(*SERVE, "--print=k8s", "--allow-no-key")
    variables = pod_variables(outcome.out)
    assert variables["VLLM_API_KEY"]["valueFrom"]["secretKeyRef"]["optional"] is True
    assert "KILN_REQUIRE_API_KEY" not in variables
    assert "anyone who reaches" in outcome.err


def test_compose_requires_a_key_on_the_network(printed):
    variables = compose_variables(printed("compose", "cpu", "--host=0.0.0.0"))
    assert variables["VLLM_API_KEY"].startswith("${VLLM_API_KEY:?")


def test_loopback_needs_no_key(printed):
    variables = compose_variables(printed("compose", "cpu"))
    assert variables["VLLM_API_KEY"] is None
    assert "KILN_REQUIRE_API_KEY" not in variables


def test_a_key_in_a_config_file_counts(printed, tmp_path):
    config = tmp_path / "team.yaml"
    config.write_text("api_key: k3y")
    config.chmod(0o644)
    variables = compose_variables(printed("compose", "cpu", "--host=0.0.0.0", "--", "--config", config))
    assert variables["VLLM_API_KEY"] is None
    assert variables["KILN_REQUIRE_API_KEY"] == "1"


@pytest.mark.parametrize("form", ["docker", "podman", "compose", "k8s"])
def test_no_form_holds_the_key(kiln, monkeypatch, form):
    monkeypatch.setenv("VLLM_API_KEY", "open-sesame")
    outcome = kiln(*SERVE, "--host=0.0.0.0", "--print", form)
    assert outcome.code == 0
    assert "sesame" not in outcome.out + outcome.err


def test_usage_reporting_is_off_unless_asked_for(printed, monkeypatch):
    monkeypatch.delenv("VLLM_NO_USAGE_STATS")
    assert "VLLM_NO_USAGE_STATS=1" in values(printed("docker", "cpu"), "-e")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    assert "VLLM_NO_USAGE_STATS=0" in values(printed("docker", "cpu"), "-e")


def test_a_device_may_ask_for_usage_reporting(kiln, images, monkeypatch):
    monkeypatch.delenv("VLLM_NO_USAGE_STATS")
    images.add("reports", 'extends = "cpu"\nenv.VLLM_NO_USAGE_STATS = "0"')
    outcome = kiln("serve", "--images", images, "--device=reports", "--model=a/b", "--print=docker")
    assert "-e VLLM_NO_USAGE_STATS=0" in outcome.out


def test_a_secret_that_has_no_variable_is_masked_in_the_python_api():
    text = Kiln().serve_config("cpu", "a/b", "k8s", vllm_arguments=["--x", '{"password": "hunter-42"}'])
    assert "hunter-42" not in text
    assert "****" in text
