"""What stops a build before its first layer."""

import pytest

from support.fake_engine import FakeApi
from support.site import this_site
from vllm_kiln import Kiln, SmokeError, UsageError
from vllm_kiln.commands import one_build
from vllm_kiln.commands.one_build import check_smoke_test
from vllm_kiln.commands.options import BuildOptions
from vllm_kiln.engine.client import Engine

EXCEPTION = 'scan.exceptions = [{ id = "CVE-2026-1", reason = "Not reachable", expires = 2099-01-01 }]'


@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("more", ["", EXCEPTION])
def test_device_evidence_is_refused_on_a_host_with_no_card(images, more):
    images.add("team", f'extends = "ascend910b"\n{more}')
    kiln = Kiln(images.path)
    engine = Engine(FakeApi(), this_site())
    with pytest.raises(SmokeError, match="drop --require device"):
        check_smoke_test(engine, kiln.plan("team"), BuildOptions(require="device"))


@pytest.mark.usefixtures("host")
def test_a_listed_model_that_lacks_a_file_is_refused(images, monkeypatch):
    monkeypatch.setattr(one_build, "fetch_model", lambda *_: None)
    images.add("team", 'extends = "cpu"\nsmoke.models = ["big"]', {"big/config.json": "{}"})
    with pytest.raises(UsageError, match="big is not a complete model: it has no tokenizer"):
        check_smoke_test(Engine(FakeApi(), this_site()), Kiln(images.path).plan("team"), BuildOptions())
