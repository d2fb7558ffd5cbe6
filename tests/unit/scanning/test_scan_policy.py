import os
from datetime import date
from pathlib import Path

import pytest

from support.site import this_site
from vllm_kiln import UsageError
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.devices.reading import site_policy
from vllm_kiln.evidence.scans import Finding
from vllm_kiln.planning.document import device_document
from vllm_kiln.publishing.sbom_document import _fixes
from vllm_kiln.scanning.components import FROM_BASE
from vllm_kiln.scanning.gate import judge_finding
from vllm_kiln.site.scan_policy import ScanException, ScanPolicy

TODAY = date(2027, 1, 10)
FINDING = Finding(id="GHSA-a", aliases=["CVE-1-1"], severity="high", package="a-b", version="1", purl="")
DIFF = "--- a/vllm/a.py\n+++ b/vllm/a.py\n@@ -1 +1 @@\n-a\n+Fixes: CVE-9-9\n"


def excepting(**keys):
    exception = ScanException(**{"id": "cve-1-1", "reason": "unused", "expires": TODAY, **keys})
    return ScanPolicy(fail_on="high", exceptions=[exception])


@pytest.mark.parametrize(
    ("policy", "of_base", "status"),
    [
        (ScanPolicy(), False, "open"),
        (ScanPolicy(fail_on="high"), False, "blocking"),
        (ScanPolicy(fail_on="critical"), False, "open"),
        (ScanPolicy(fail_on="high"), True, "blocking"),
        (ScanPolicy(fail_on="high", base_fail_on="never"), True, "open"),
        (ScanPolicy(fail_on="high", base_fail_on="never"), False, "blocking"),
        (ScanPolicy(fail_on="never").joined(ScanPolicy(fail_on="low")), False, "blocking"),
        (ScanPolicy(base_fail_on="never").joined(ScanPolicy(fail_on="low")), True, "blocking"),
        (ScanPolicy(base_fail_on="high"), False, "blocking"),
        (ScanPolicy(base_fail_on="high").joined(ScanPolicy()), False, "blocking"),
        (ScanPolicy(base_fail_on="high").joined(ScanPolicy(fail_on="never")), False, "open"),
        (excepting(), False, "excepted"),
        (excepting(package="A_B"), False, "excepted"),
        (excepting(package="other"), False, "blocking"),
        (excepting(expires=date(2027, 1, 9)), False, "blocking"),
    ],
)
def test_what_stops_a_release(policy, of_base, status):
    assert judge_finding(FINDING, {"properties": [FROM_BASE] * of_base}, policy, TODAY).status == status


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('fail_on = "severe"', "scan.fail_on"),
        ('failon = "high"', "fail_on"),
        ('exceptions = [{ id = "CVE-1-1", expires = 2027-01-01 }]', "reason: is required"),
        ('exceptions = [{ id = "CVE-1-1", reason = " ", expires = 2027-01-01 }]', "is not a reason"),
        ('exceptions = [{ id = "CVE-1-1", reason = "x" }]', "expires: is required"),
        ('exceptions = [{ id = "CVE-1-1", reason = "x", expires = "soon" }]', "must be a date"),
    ],
)
def test_a_bad_policy_is_refused_in_either_file(images, text, words):
    images.add("mine", f'extends = "cpu"\n[scan]\n{text}')
    with pytest.raises(UsageError, match=words):
        images.load("mine")
    Path(os.environ["KILN_CONFIG"]).write_text(f"[scan]\n{text}")
    with pytest.raises(UsageError, match=rf"kiln.toml: .*{words}"):
        site_policy(this_site().settings)


@pytest.mark.parametrize(
    ("name", "text", "fixes"),
    [
        ("a.patch", f"Reason: x\nFixes: CVE-1-1,\n  GHSA-ab-cd\n\n{DIFF}", ["CVE-1-1", "GHSA-ab-cd"]),
        ("a.patch", f"\ufeffCVE: CVE-1-1\n{DIFF}".replace("\n", "\r\n"), ["CVE-1-1"]),
        ("a.patch", f"Fixes: CVE-1-1\n\n{DIFF}".encode("utf-16"), ["CVE-1-1"]),
        ("a.patch", f"Mend it\nFixes: #123\n\nThis is not CVE-1-1.\n{DIFF}", []),
        ("a.patch", f'Fixes: 1a2b3c ("Test CVE-1-1")\nFixes: CVE-1-2 (not CVE-1-3)\n{DIFF}', []),
        ("a.patch", f"Fixes: CVE-1-1-partly\nFixes: CVE-1-2\n{DIFF}", ["CVE-1-2"]),
        ("a.py", "# Fixes: CVE-1-1\nimport os\n", ["CVE-1-1"]),
    ],
)
def test_a_patch_declares_what_it_fixes_above_its_diff(images, kiln, name, text, fixes):
    images.add("mine", f'extends = "cpu"\nvllm.patches = ["{name}"]', {name: text})
    assert device_document(images.load("mine"))["patches"][-1]["fixes"] == fixes
    assert name == "a.py" or kiln("patches", "list", "--images", images, "--device=mine").code == 0


@pytest.mark.parametrize(
    ("applied", "fixes"),
    [
        ({"sha256": "old", "text": DIFF}, {"CVE-1-1"}),
        ({"sha256": "new", "text": DIFF}, set()),
        ({"sha256": "recoded", "text": DIFF}, set()),
        ({"sha256": "recoded", "text": f"Fixes: CVE-1-1\n{DIFF}"}, {"CVE-1-1"}),
        ({"sha256": "old", "text": f"Fixes: all but CVE-1-1\n{DIFF}"}, set()),
    ],
)
def test_only_the_file_that_was_applied_fixes_anything(applied, fixes):
    files = [
        {"id": "a", "file": "a@old.patch", "sha256": "old", "fixes": ["CVE-1-1"]},
        {"id": "a", "file": "a@new.patch", "sha256": "new"},
    ]
    manifest = Manifest(format=1, device="card", patches=files, spec={"serve": {}, "smoke": {"model": ""}})
    assert _fixes({"id": "a", **applied}, manifest) == fixes
