"""Which faults the smoke test's questions catch in each dtype. The manual's table must say the same."""

import copy
import re
from dataclasses import replace
from pathlib import Path

import pytest

from support import seeded_faults
from support.devices import CHECKOUT
from support.site import this_site
from vllm_kiln.building.manifest import read_manifest
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.containers import Deadline, created
from vllm_kiln.evidence.records import failures
from vllm_kiln.host.machine import Machine
from vllm_kiln.proving.placement import SmokeOptions, place
from vllm_kiln.proving.reference import compare_with_reference
from vllm_kiln.proving.server_checks import ServerChecks
from vllm_kiln.proving.setup import SmokeSetup

DTYPES = ("float32", "float16", "bfloat16")
ASKED = ("chat", "top-k-top-p", "concurrency", "long-prompt")


def documented(dtype):
    page = (CHECKOUT / "docs/reference/checks.md").read_text()
    rows = re.findall(
        r"^\| `([a-z-]+)` \|[^|]+\|((?: (?:caught|missed|passes)[^|]*\|){3})$", page, re.MULTILINE
    )
    return {name: cells.split("|")[DTYPES.index(dtype)].strip() for name, cells in rows}


def ask_under_each_fault(engine, setup):
    """One server has each fault in turn. Return what its checks found under each."""
    launch = setup.server_launch()
    copies = {"/broken/sitecustomize.py": Path(seeded_faults.__file__)}
    launch = replace(launch, copies=copies, environment={**launch.environment, "PYTHONPATH": "/broken"})
    found = {}
    with created(engine, launch) as container:
        started = ServerChecks(setup, container, engine.site.progress)
        started.run(only=("health", "platform"))
        assert not failures(started.checks)
        for fault in ("none", *seeded_faults.OWN_FAULTS, *seeded_faults.SHARED_FAULTS):
            container.execute(["sh", "-c", f"echo {fault} > {seeded_faults.FAULT_FILE}"], Deadline(60))
            server = copy.copy(started)
            server.checks = []
            server.replies = []
            server.run(only=(*ASKED, "known-answers", "prompts"))
            assert server.loss is None
            found[fault] = server
    return found


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param("float32", marks=pytest.mark.faults),
        pytest.param("float16", marks=pytest.mark.large),
        pytest.param("bfloat16", marks=pytest.mark.large),
    ],
)
def test_the_manual_says_which_faults_are_caught(cpu_image, smoke_model, dtype):
    engine = connect(this_site())
    image = engine.find(cpu_image)
    manifest = read_manifest(engine, image)
    # A cached prefix would carry one fault's numbers over to the next.
    options = SmokeOptions(timeout=3600, vllm_arguments=("--dtype", dtype, "--no-enable-prefix-caching"))
    setup = SmokeSetup(image.id, manifest, smoke_model, options, place(manifest, options, Machine()))
    servers = ask_under_each_fault(engine, setup)

    log = engine.site.cache.new_log("cpu", "faults")
    found = {}
    for fault, server in servers.items():
        # The reference would share a shared fault, so it is not asked about one.
        if fault not in seeded_faults.SHARED_FAULTS and not failures(server.checks):
            server.checks += compare_with_reference(engine, [server], log)
        print(
            dtype,
            fault,
            *(f"\n  {check.status} {check.name}: {check.detail}" for check in server.checks[-3:]),
        )
        assert not any(check.inconclusive for check in server.checks)
        found[fault] = "caught" if failures(server.checks) else "passes" if fault == "none" else "missed"

    cells = documented(dtype)
    certain = [fault for fault, cell in cells.items() if "narrowly" not in cell]
    assert cells.keys() == found.keys()
    assert {fault: found[fault] for fault in certain} == {fault: cells[fault].split()[0] for fault in certain}
