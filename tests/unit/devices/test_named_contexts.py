"""`base.contexts` takes folders and images."""

import pytest

from vllm_kiln.errors import UsageError

DEVICE = 'extends = "cpu"\n[base]\ndockerfile = "Dockerfile"\ncontexts = {{ {} }}'
FILES = {"Dockerfile": "FROM scratch\n", "sdk/readme": ""}


def test_a_folder_becomes_its_path_and_an_image_stays_as_written(images):
    folder = images.add("own", DEVICE.format('sdk = "sdk", tools = "docker-image://team/tools:1"'), FILES)
    contexts = images.load("own").spec.base.contexts
    assert contexts == {"sdk": str(folder / "sdk"), "tools": "docker-image://team/tools:1"}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ('sdk = "absent"', "does not exist"),
        ('sdk = "sdk/readme"', "is a file"),
        ('sdk = "oci-layout://sdk"', "must be a folder"),
        ('sdk = "docker-image://"', "is not an image reference"),
        ('"a=b" = "sdk"', "the name of a build context"),
    ],
)
def test_anything_else_is_refused(images, entry, expected):
    images.add("own", DEVICE.format(entry), FILES)
    with pytest.raises(UsageError, match=expected):
        images.load("own")
