"""`lock` pins a base that the engine lacks, and does not pull it. The fake engine cannot pull."""

import json

import pytest

from support.fake_engine import FakeApi


@pytest.fixture
def lock(images, kiln, repo, monkeypatch):
    images.add("vendor", f'base.image = "{repo}:1"\nvllm = {{ version = "0.32.0", source = "base" }}')
    FakeApi().connected(monkeypatch)
    monkeypatch.setenv("KILN_PULL", "missing")
    return lambda *options: kiln("lock", "--images", images, "--device=vendor", *options)


def test_both_digests_come_from_the_registry(candidate, images, lock):
    image = candidate()
    image.repository.put(image.manifest, "1")
    assert lock("--platform=amd64").code == 0
    pin = json.loads((images.path / "vendor/linux-amd64.base.json").read_text())
    assert pin["digest"] == image.digest
    assert pin["id"] == image.manifest.config_digest
    assert lock("--platform=amd64", "--check").code == 0


def test_an_image_for_another_platform_is_not_pinned(candidate, lock):
    image = candidate()
    image.repository.put(image.manifest, "1")
    assert "has no image for linux/arm64" in lock("--platform=arm64").err
    refused = lock("--platform=arm64", "--check")
    assert refused.code == 2
    assert "lock --device vendor --platform linux/arm64" in refused.err
