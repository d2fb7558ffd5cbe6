import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.fake_engine import FakeApi
from support.mirror import PASSWORD, vllm_release


@pytest.fixture(autouse=True)
def mirror(site_mirror, host):
    site_mirror.publish(vllm_release("0.32.0"))


@pytest.fixture
def engine(monkeypatch, tmp_path):
    facts = {"free": 100e9}
    FakeApi().connected(monkeypatch).data_folder = str(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=facts["free"]))
    return facts


def test_it_names_the_device_that_fits_and_warns_of_an_old_engine(kiln, host, engine):
    host.install("mlu590", "cabc:0590", cards=[0, 1])
    host.add_chip("10de:10f0", kind="0x040300")
    outcome = kiln("doctor")
    assert outcome.code == 0, outcome.out
    for part in ("fit --device mlu590.", "can name 0,1", "600.1.2", "clone3", "classic", "index answers"):
        assert part in outcome.out


def test_it_goes_on_without_an_engine(kiln):
    outcome = kiln("doctor")
    assert outcome.code == 3
    assert all(
        part in outcome.out for part in ("Start Docker", "channel answers", "--device cpu", "Old Xeon")
    )


def test_a_devices_missing_base_and_card_have_remedies(kiln, engine):
    outcome = kiln("doctor", "--device", "mlu370")
    assert outcome.code == 3
    assert outcome.err == "error: Something needed is missing: base, chip.\n"
    assert all(part in outcome.out for part in ("Ask Cambricon", "--base-image", "this host has none"))


def test_a_full_disk_and_a_refusing_mirror_are_missing(kiln, engine):
    engine["free"] = 1e9
    settings = Path(os.environ["KILN_CONFIG"])
    settings.write_text(settings.read_text().replace(PASSWORD, "wrong-password"))
    outcome = kiln("doctor", "--device", "cpu")
    assert outcome.code == 3
    assert outcome.err == "error: Something needed is missing: disk, mirrors.\n"
    assert outcome.out.count("answered 401") == 2
    assert "wrong-password" not in outcome.out
