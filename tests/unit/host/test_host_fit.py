import os
import shlex

import pytest


def values(words, flag):
    return [words[index + 1] for index, word in enumerate(words) if word == flag]


@pytest.mark.parametrize(
    ("installed", "pci_id", "removed", "words", "parts"),
    [
        ("mlu370", "cabc:0370", "/dev/cambricon_ctl", "mlu370", ["/dev/cambricon_ctl", "hardware.nodes"]),
        (
            "mlu370",
            "cabc:0370",
            "/dev/cambricon_dev1",
            "mlu370 --cards 1",
            ["cambricon_dev1", "--cards 0,2,3"],
        ),
        ("mlu590", "cabc:0590", "", "mlu370", ["MLU370", "cabc:0590", "--device mlu590"]),
        ("ascend910b", "19e5:d802", "/usr/local/dcmi", "ascend910b", ["/usr/local/dcmi", "--mount"]),
        ("cuda", "10de:2330", "", "cuda", ["535.54.03", "580"]),
        ("vacc", "1ec6:0100:0020", "", "vacc", ["1ec6:0100:0020", "1ec6:0100:0022"]),
    ],
)
def test_an_unfit_host_is_named_before_start(kiln, host, installed, pci_id, removed, words, parts):
    host.install(installed, pci_id, driver="535.54.03\n")
    if removed:
        host.remove(removed)
    outcome = kiln("serve", "--model", "a/b", "--device", *words.split())
    assert outcome.code == 3
    assert all(part in outcome.err for part in parts), outcome.err
    assert "privileged" not in outcome.err


def test_missing_cpu_flags_are_named_with_what_the_cpu_has(kiln, images, host):
    images.add("wide", 'extends = "cpu"\nhardware.cpu_flags = ["avx2", "avx512f"]')
    outcome = kiln("serve", "--images", images, "--device", "wide", "--model", "a/b")
    assert outcome.code == 3
    assert "needs avx512f; Old Xeon has avx, avx2" in outcome.err


def test_restricted_nodes(kiln, host):
    host.install("rocm", "1002:74a1")
    host.remove("/dev/dri")
    host.add("/etc/group", "video:x:44:\n")
    group = host.add("/dev/dri/renderD128", mode=0o660).stat().st_gid
    outcome = kiln("serve", "--device=rocm", "--model=a/b", "--print=docker")
    assert values(shlex.split(outcome.out), "--group-add") == ["44", str(group)]
    assert f"/dev/dri/renderD128 is open only to group {group}" in outcome.err
    host.add("/dev/kfd", mode=0o600)
    outcome = kiln("serve", "--device=rocm", "--model=a/b")
    assert outcome.code == 3
    assert f"/dev/kfd has mode 600 and owner {os.getuid()}" in outcome.err
