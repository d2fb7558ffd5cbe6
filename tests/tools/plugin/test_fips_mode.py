import pytest

from tests.support.patch_site import PatchSite
from vllm_kiln_plugin import fips

RED_HATS = "/proc/sys/crypto/fips_enabled FATAL FIPS SELFTEST FAILURE"
IMPORT_EACH = """
import os
for name in ("video", "plain", "space.video", "space.other"):
    try: __import__(name); print(name)
    except ImportError: pass
print(os.environ.get("OPENSSL_FORCE_FIPS_MODE"))
"""


def wheel(name, folder, openssl):
    files = {
        f"{folder}/__init__.py": "",
        f"{folder}/fast.abi3.so": "",
        f"{name}.libs/libcrypto-1a.so.1": openssl,
    }
    return {**files, f"{name}-1.dist-info/RECORD": "".join(f"{file},,\n" for file in files)}


@pytest.fixture
def site(tmp_path):
    made = PatchSite(tmp_path)
    made.write(wheel("video_kit", "video", RED_HATS))
    made.write(wheel("space_video", "space/video", RED_HATS))
    made.write(wheel("plain", "plain", "another OpenSSL"))
    made.write({"space/other/__init__.py": ""})
    return made


@pytest.mark.parametrize("value", ["1", "0"])
def test_only_packages_that_would_abort_are_hidden_and_the_variable_stays(site, value):
    assert site.output(IMPORT_EACH, OPENSSL_FORCE_FIPS_MODE=value) == ["plain", "space.other", value]


def test_nothing_is_hidden_outside_fips_mode(site):
    assert site.output(IMPORT_EACH) == ["video", "plain", "space.video", "space.other", "None"]


@pytest.mark.parametrize(("switch", "count"), [("1\n", 2), ("0\n", 0)])
def test_the_kernels_switch_counts_too(site, tmp_path, monkeypatch, switch, count):
    (tmp_path / "fips_enabled").write_text(switch)
    monkeypatch.setattr(fips, "_KERNEL_SWITCH", str(tmp_path / "fips_enabled"))
    monkeypatch.setattr("sys.path", [str(site.packages)])
    assert len(fips.warnings()) == count
