"""What `serve --print k8s` writes, as a real API server takes it."""

import pytest
import yaml

from support.kubernetes import started_cluster
from support.printed_forms import AWKWARD, no_keys, printed
from vllm_kiln.devices.catalog import Catalog

__all__ = ["no_keys", "printed"]  # Fixtures.
pytestmark = pytest.mark.usefixtures("host")
NEEDING_NOTHING = {"cpu", "cpu-native", "cuda", "cuda-official", "spyre", "zen"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with started_cluster(tmp_path_factory.mktemp("cluster")) as started:
        for profile in ("privileged", "restricted"):
            started.add_namespace(profile, profile)
        yield started


def apply_with_pod(cluster, text):
    """Return the answer to its pod. A pod security profile only warns of a Deployment."""
    documents = list(yaml.safe_load_all(text))
    for document in documents:
        answer = cluster.apply(document)
        assert answer.ok, answer.text
    template = documents[0]["spec"]["template"]
    metadata = documents[0]["metadata"] | template["metadata"]
    return cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})


@pytest.mark.parametrize("device", Catalog().names())
def test_every_devices_manifest_is_accepted(cluster, printed, device):
    cards = ["--cards", "2,3"] if Catalog().load(device).spec.hardware.has_cards else []
    words = ("--namespace=privileged", "--host=::", *cards, "--", "--api-key=k", "--x", *AWKWARD)
    answer = apply_with_pod(cluster, printed("k8s", device, *words, model="/srv/models/mine"))
    assert answer.ok, answer.text
    assert "privileged" not in answer.json()["spec"]["containers"][0]["securityContext"]


@pytest.mark.parametrize("device", Catalog().names())
def test_those_that_need_nothing_of_the_node_pass_the_restricted_profile(cluster, printed, device):
    answer = apply_with_pod(cluster, printed("k8s", device, "--namespace=restricted"))
    assert answer.ok == (device in NEEDING_NOTHING), answer.text
    assert answer.ok or "violates PodSecurity" in answer.text


def test_a_service_takes_a_name_replicas_groups_and_files(cluster, printed, tmp_path):
    template = tmp_path / "my template.jinja"
    template.write_text("{{ messages }} 模型")
    template.chmod(0o644)
    options = ("--name=chat", "--namespace=restricted", "--replicas=3", "--group=109", "--cache-size=1Gi")
    flags = ("--chat-template", template, "--served-model-name", "$(POD_NAME)")
    text = printed("k8s", "cuda", *options, "--", *flags)
    answer = apply_with_pod(cluster, text)
    assert answer.ok, answer.text
    assert answer.json()["spec"]["securityContext"]["supplementalGroups"] == [109]
    deployment, _, claim, _ = (cluster.apply(document).json() for document in yaml.safe_load_all(text))
    assert deployment["metadata"]["name"] == "chat"
    assert deployment["metadata"]["namespace"] == "restricted"
    assert deployment["spec"]["replicas"] == 3
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]


def test_this_server_refuses_an_unknown_field(cluster, printed):
    deployment = next(yaml.safe_load_all(printed("k8s", "cpu")))
    deployment["spec"]["replica"] = 2
    assert not cluster.apply(deployment).ok


@pytest.mark.parametrize("device", ["rocm", "xpu"])
def test_a_pod_gets_no_group_of_the_machine_that_printed_it(kiln, host, device):
    host.add("/etc/group", "video:x:44:\n")
    outcome = kiln("serve", "--device", device, "--model=a/b", "--print=k8s")
    assert "supplementalGroups" not in outcome.out
    assert "Give --group" in outcome.err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--print=k8s --name=Chat_1", "lower-case letters"),
        ("--print=k8s --namespace=a.b", "namespace"),
        ("--print=k8s --replicas=-1", "replicas"),
        ("--print=docker --replicas=2", "goes only with --print k8s"),
    ],
)
def test_what_a_cluster_would_refuse_is_refused_first(kiln, words, said):
    outcome = kiln("serve", "--device=cpu", "--model=a/b", *words.split())
    assert outcome.code == 2
    assert said in outcome.err
