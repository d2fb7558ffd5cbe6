"""Fixtures for the tests of `serve --print`."""

import shlex

import pytest

AWKWARD = ["$HOME ${x:-y} $(PATH) $$", "a: 'b' \"c\" #d\n`e`; 模型", "1e3", "y"]


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("VLLM_API_KEY", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def printed(kiln):
    def run(form, device, *words, model="org/name"):
        outcome = kiln("serve", "--device", device, "--model", model, "--print", form, *words)
        assert outcome.code == 0, outcome.err
        return shlex.split(outcome.out) if form == "docker" else outcome.out

    return run


def values(words, flag):
    return [words[index + 1] for index, word in enumerate(words) if word == flag]
