"""What stops a build before its first layer."""

import pytest

from support.fake_engine import FakeApi
from support.site import this_site
from vllm_kiln import Kiln, SmokeError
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
