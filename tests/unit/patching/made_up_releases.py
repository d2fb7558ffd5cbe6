"""Small releases of vLLM and of a vendor's package, and the commands that read them."""

import json

from support.mirror import tarball, wheel

CORE = (
    "def step(x):\n    a = 0\n    b = 1\n    c = 2\n    d = 3\n    return x + 1\n\n\ndef stop():\n    pass\n"
)
RELEASES = {
    "1.0": CORE,
    "1.1": CORE.replace("a = 0", "a = (0)  # note"),
    "1.2": CORE.replace("a = 0", "a = 7"),
    "1.3": CORE.replace("x + 1", "x + 2"),
    "1.4": CORE.replace("x + 1", "y").replace("step(x)", "step(y)"),
    "1.5": None,
    "2.0": CORE.replace("x + 1", "x * 9"),
    "3.0rc1": CORE,
}
DEVICE = 'base.conda = ["python 3.12.*"]\nvllm.version = "1.0"\n'


def diff(package="vllm", versions=">=1,<2"):
    return (
        f"Versions: {versions}\nReason: Off by one.\n\n--- a/{package}/core.py\n+++ b/{package}/core.py\n"
        "@@ -5,3 +5,3 @@\n     d = 3\n-    return x + 1\n+    return x + 2\n \n"
    )


def hook(*packages, versions=None):
    steps = "".join(
        f'@patch.wrap("{name}.core:step", signature="(x)")\ndef step_{name}(original, x): ...\n'
        for name in packages
    )
    declaration = f"patch = PatchSet(reason='Why.', versions={versions or {}})"
    return f"from vllm_kiln_plugin.runtime import PatchSet\n{declaration}\n{steps}"


def release(core):
    files = {
        "setup.py": "",
        "requirements/common.txt": "",
        "PKG-INFO": "",
        "vllm/__init__.py": "",
        "vllm/_version.py": "v = 1\n",
    }
    files |= {
        "vllm/old.py": "a = 1",
        "vllm/v1/__init__.py": "",
        "vllm/empty.py": "",
        "vllm/dos.txt": "a\r\nb\r\n",
        "vllm/a b.json": "{}\n",
    }
    return files | ({"vllm/core.py": core} if core else {})


def publish_releases(mirror):
    for version, core in RELEASES.items():
        files = {f"vllm-{version}/{path}": text for path, text in release(core).items()}
        mirror.publish((f"vllm-{version}.tar.gz", tarball(files, "gz")))
        mirror.publish(
            wheel("vendor-kit", version, files={"vendor_kit/core.py": core or "", "vendor_kit/k.so": ""})
        )


def checker(kiln, images):
    def run(patches, *words, more="", device="d"):
        images.add("d", f"{DEVICE}vllm.patches = {list(patches)}\n{more}", patches)
        outcome = kiln("patches", "check", "--images", images, "--device", device, "--json", *words)
        outcome.found = json.loads(outcome.out)["patches"] if outcome.out else []
        outcome.statuses = [found["status"] for found in outcome.found]
        return outcome

    return run


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).unlink() if text is None else (root / name).write_bytes(text.encode("latin-1"))
    return root


def exporter(kiln, images, tmp_path):
    tree = write(tmp_path / "tree", release(CORE))

    def run(edits, *words, version="1.0"):
        write(tree, edits)
        images.add("d", DEVICE.replace("1.0", version) + f'vllm.source = {{ path = "{tree}" }}')
        return kiln("patches", "export", "--images", images, "--device", "d", *words)

    run.tree = tree
    run.file = images.path / "d/patches/vllm-tree.patch"
    return run
