"""Serve each release of vLLM as a child of `cpu` that sets only its version, and record the results.

The three scores are each the mean difference in log-probabilities from a witness, and its limit.
"""

import argparse
import csv
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock
from packaging.version import Version

from support.devices import CHECKOUT, KILN, DeviceFolder, docker
from support.host_image import on_host
from support.site import cache_folder, locker, this_site
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.errors import KilnError
from vllm_kiln.evidence.records import Check, failures
from vllm_kiln.patching.portable import portable_fit
from vllm_kiln.patching.releases import Releases

RESULTS = CHECKOUT / "docs/tested-vllm.csv"
HEADER = (
    "vLLM",
    "Adapter",
    "Python",
    "torch asked for",
    "torch installed",
    "bfloat16",
    "float32",
    "Known answers",
    "Ran in",
    "Result",
)
_SCORED = ("correctness", "float32", "known-answers")
OLDEST, OLDER_ONES = Version("0.11.0"), ["0.6.4", "0.6.4.post1"]


def releases():
    found = Packages(this_site()).releases("vllm")
    kept = (it for it, files in found.items() if not all(file.is_yanked for file in files))
    return OLDER_ONES + [str(it) for it in sorted(kept) if it >= OLDEST and not it.is_prerelease]


def try_release(version, *, in_image):
    """Return the table's row, and what went wrong."""
    with tempfile.TemporaryDirectory() as folder:
        images = DeviceFolder(Path(folder, "images"))
        images.add("sweep", f'extends = "cpu"\nvllm.version = "{version}"\n')
        place = "image" if in_image else "host"
        try:
            checks, log = (_in_image if in_image else _on_host)(images)
            lock = locker(images.load("sweep")).current(locked=True)
        except (KilnError, AssertionError) as error:
            return [version, *[""] * 7, place, "not installed"], [str(error)]
    adapter = portable_fit(Releases(this_site()).locked("vllm", lock.vllm).folder).adapter
    found = {check.name: check for check in checks}
    faults = [f"{check.name}: {check.detail}" for check in failures(checks)]
    faults += [f"{name}: not run" for name in _SCORED if name not in found or found[name].status == "skipped"]
    python, distances = (
        ".".join(lock.base.python.split(".")[:2]),
        [_distance(found.get(it)) for it in _SCORED],
    )
    result = f"failed: {faults[0].partition(':')[0]}" if faults else "passed"
    row = [
        version,
        adapter,
        python,
        lock.torch["asked"],
        lock.torch["installed"],
        *distances,
        place,
        result,
    ]
    return row, [*faults, log] if faults else []


def _on_host(images):
    log = this_site().cache.new_log("sweep", "smoke")
    with on_host(images.load("sweep")) as image:
        return [*image.audit(), *image.smoke(log)], f"The log is {log.path}."


def _in_image(images):
    report = images.path / "report.json"
    words = ["--images", images, "--device=sweep", "--no-locked", "--timeout=1200", "--report", report]
    output = subprocess.run(
        [*KILN, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout
    image = json.loads(report.read_text())["images"][0] if report.exists() else {}
    assert image.get("id"), output
    _remove(image["id"])
    return [Check.model_validate(check) for check in image["checks"]], output


def _remove(image):
    """With the layers above its base, which no other release shares."""

    def layers(name):
        return docker("inspect", '--format={{join .RootFS.Layers " "}}', name)

    whole = layers(image)
    kept = docker("images", "--format={{.Repository}}:{{.Tag}}", "vllm-kiln/layer").split()
    docker("rmi", "--force", image)
    for name in (it for it in kept if ":before-dependencies-" not in it and whole.startswith(layers(it))):
        docker("rmi", name, check=False)


def _distance(check):
    found = check and re.search(r"by ([\d.]+) on average \(limit ([\d.]+)", check.detail)
    return f"{found[1]} of {found[2]}" if found else ""


def documented_rows():
    _, *rows = csv.reader(RESULTS.read_text().splitlines())
    return {row[0]: row for row in rows}


def record(row):
    """The other rows stay, so a sweep can be shared among processes, or continued."""
    with FileLock(cache_folder("scratch") / "sweep.guard"):
        rows = sorted(
            {**documented_rows(), row[0]: row}.values(), key=lambda it: Version(it[0]), reverse=True
        )
        with RESULTS.open("w") as file:
            csv.writer(file, lineterminator="\n").writerows([HEADER, *rows])


def main():
    parser, has_failed = argparse.ArgumentParser(prog="scripts/sweep", description=__doc__), False
    parser.add_argument("versions", nargs="*", help="only these; by default, all")
    parser.add_argument("--on-host", action="store_true", help="install on this host, and build no image")
    options = parser.parse_args()
    for version in options.versions or releases():
        row, problems = try_release(version, in_image=not options.on_host)
        record(row)
        print(" | ".join(row), *problems, sep="\n  ", flush=True)
        has_failed |= bool(problems)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
