import pytest
import yaml

from support.printed_forms import no_keys, printed, values

__all__ = ["no_keys", "printed"]  # Fixtures.
pytestmark = pytest.mark.usefixtures("host")
FOLDER = "/home/kiln/.cache/vllm"


def by_kind(text):
    return {document["kind"]: document for document in yaml.safe_load_all(text)}


def pod_of(documents):
    return documents["Deployment"]["spec"]["template"]["spec"]


def cache_volume(documents):
    pod = pod_of(documents)
    (name,) = [
        mount["name"] for mount in pod["containers"][0]["volumeMounts"] if mount["mountPath"] == FOLDER
    ]
    return next(volume for volume in pod["volumes"] if volume["name"] == name)


def test_docker_and_compose_mount_the_same_named_volume(printed):
    volume = f"kiln-cuda-cache-10001:{FOLDER}"
    assert volume in values(printed("docker", "cuda"), "-v")
    assert volume in yaml.safe_load(printed("compose", "cuda"))["services"]["kiln-cuda"]["volumes"]


@pytest.mark.parametrize(
    ("words", "size"), [("cuda", "20Gi"), ("cuda --cache-size=5Gi", "5Gi"), ("cpu --cache-size=1Gi", "1Gi")]
)
def test_a_claim_outlives_the_pod(printed, words, size):
    documents = by_kind(printed("k8s", *words.split()))
    claim = documents["PersistentVolumeClaim"]
    assert claim["spec"]["resources"] == {"requests": {"storage": size}}
    assert cache_volume(documents)["persistentVolumeClaim"] == {"claimName": claim["metadata"]["name"]}
    assert pod_of(documents)["securityContext"]["fsGroup"] == 10001


@pytest.mark.parametrize("words", ["cpu", "cuda --cache-size=0"])
def test_a_pod_can_do_without_a_claim(printed, words):
    documents = by_kind(printed("k8s", *words.split()))
    assert list(documents) == ["Deployment", "Service"]
    assert cache_volume(documents)["emptyDir"] == {}


def test_a_size_that_is_none_is_refused(kiln):
    outcome = kiln("serve", "--device=cuda", "--model=a/b", "--print=k8s", "--cache-size=big")
    assert outcome.code == 2
    assert "cache_size" in outcome.err
