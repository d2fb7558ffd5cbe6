"""Steps that change a folder at random, each of which checks that it got the tree that the step before it left."""

import json
import tarfile

from support.devices import run_python
from support.engine import build
from support.registry import run

DESCRIBE = """
import hashlib, json, os, stat

def describe(root="/opt/tree"):
    tree, names = {}, {}
    for folder, folders, files in os.walk(root):
        for path in sorted(os.path.join(folder, name) for name in folders + files):
            status = os.lstat(path)
            entry = {"mode": status.st_mode, "owner": [status.st_uid, status.st_gid]}
            if stat.S_ISLNK(status.st_mode):
                entry["target"] = os.readlink(path)
            else:
                own = [name for name in os.listxattr(path) if name.startswith(("user.team", "security.cap"))]
                entry["xattrs"] = {name: os.getxattr(path, name).hex() for name in own}
            if stat.S_ISREG(status.st_mode):
                entry["content"] = hashlib.sha256(open(path, "rb").read()).hexdigest()
            tree[path] = entry
    return tree
"""
_CHANGE = """
import contextlib, random, shutil, subprocess, sys

LEFT = "/opt/left.json"
os.makedirs("/opt/tree", exist_ok=True)
if os.path.exists(LEFT):
    left, found = json.load(open(LEFT)), describe()
    for path in {*left, *found}:
        assert left.get(path) == found.get(path), (path, left.get(path), found.get(path))

chance = random.Random(int(sys.argv[1]))
NAMES = ["a", "b", "c.py", "with space", "é", ".hidden", "long" * 40]
# Linux's own form of `setcap cap_net_bind_service+p`.
CAPABILITY = bytes.fromhex("0000000200040000000000000000000000000000")

def some(is_kind):
    paths = [path for path, entry in sorted(describe().items()) if is_kind(entry["mode"])]
    # After a change to a lower layer's hard link, fuse-overlayfs shows its other name now one way, now another.
    paths = [path for path in paths if "linked-" not in path]
    return chance.choice(paths) if paths else None

def remove(path):
    shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)

def free_place():
    path = os.path.join(chance.choice(["/opt/tree", some(stat.S_ISDIR) or "/opt/tree"]), chance.choice(NAMES))
    if os.path.lexists(path):
        remove(path)
    return path

def write(path):
    with open(path, "wb") as file:
        file.write(chance.randbytes(chance.choice([0, 5, 512, 3000])))

def fill(path):
    os.mkdir(path)
    for name in chance.sample(NAMES, 3):
        write(os.path.join(path, name))

def replace_folder(path):
    shutil.rmtree(path)
    chance.choice([fill, write, os.mkdir, lambda place: os.symlink("/etc", place)])(path)

def edit_unseen(path):
    status = os.stat(path)
    with open(path, "r+b") as file:
        file.write(chance.randbytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

def move(path):
    target = os.path.join("/opt/tree", f"moved-{chance.random()}")
    subprocess.check_call(["mv", path, target])

def link_twice(_):
    first = os.path.join("/opt/tree", f"linked-{chance.random()}")
    write(first)
    os.link(first, f"{first}-too")

def is_file_or_folder(mode):
    return stat.S_ISREG(mode) or stat.S_ISDIR(mode)

CHANGES = [
    (None, lambda _: write(free_place())),
    (None, lambda _: fill(free_place())),
    (None, lambda _: fill(free_place())),
    (None, lambda _: os.symlink(chance.choice(["/etc", "/opt/conda", "../gone"]), free_place())),
    (None, lambda _: os.mkfifo(f"/opt/tree/pipe-{chance.random()}")),
    (None, link_twice),
    (stat.S_ISDIR, replace_folder),
    (stat.S_ISREG, edit_unseen),
    (stat.S_ISREG, lambda path: os.setxattr(path, "security.capability", CAPABILITY)),
    (bool, remove),
    (is_file_or_folder, move),
    (is_file_or_folder, lambda path: os.chmod(path, chance.choice([0o700, 0o755, 0o2775, 0o1777, 0o4755]))),
    (bool, lambda path: os.lchown(path, chance.choice([0, 1234]), 44)),
    (stat.S_ISREG, lambda path: os.setxattr(path, "user.team", chance.randbytes(4))),
]
if int(sys.argv[1]) >= int(sys.argv[2]):  # Of a file's attributes, a builder keeps only its capabilities.
    del CHANGES[-1]
    for path, entry in describe().items():
        if "user.team" in entry.get("xattrs", ()) and "user.team" in os.listxattr(path):
            os.removexattr(path, "user.team")
for _ in range(60):
    is_kind, change = chance.choice(CHANGES)
    path = some(is_kind) if is_kind else "anywhere"
    # fuse-overlayfs refuses a few changes above a lower layer's files. Whatever it leaves must be captured.
    with contextlib.suppress(OSError):
        if path:
            change(path)
if int(sys.argv[1]) > int(sys.argv[2]):  # So that the last tree has an attribute, whatever chance has left.
    write("/opt/tree/capable")
    os.setxattr("/opt/tree/capable", "security.capability", CAPABILITY)
json.dump(describe(), open(LEFT, "w"))
"""
_STEPS = 5


def check_random_changes(images, parent, repo, folder):
    """A template block, which a builder runs, comes last. The script before it removes the user's attributes."""
    scripts = {f"change-{seed}.sh": f"python /opt/change.py {seed} {_STEPS - 1}\n" for seed in range(_STEPS)}
    steps = ", ".join(f'{{ script = "{name}" }}' for name in scripts)
    files = {
        **scripts,
        "change.py": DESCRIBE + _CHANGE,
        "block.j2": f"{{% block before_user %}}RUN python /opt/change.py {_STEPS} {_STEPS - 1}{{% endblock %}}",
    }
    keys = f'steps = [{steps}]\nfiles."/opt/change.py" = "change.py"\ntemplate = "block.j2"'
    images.add("random", f'extends = "{parent}"\n{keys}', files)
    _, image = build(images, "random", "--no-smoke", "--accept-evidence=static", "--push", repo)

    assert image["layers"][-1]["size"] < 1_000_000  # The block's layer has only what it changed.

    code = f"{DESCRIBE}\nprint(json.dumps([json.load(open('/opt/left.json')), describe()]))"
    left, tested = json.loads(run_python(image["id"], code, user="0"))
    assert len(left) > 40
    assert any(entry.get("xattrs") for entry in left.values())
    for path in {*left, *tested}:
        assert tested.get(path) == left.get(path), (path, tested.get(path), left.get(path))

    run("crane", "pull", "--format=oci", f"{repo}:random-latest", folder / "published")
    manifest = json.loads(run("crane", "manifest", f"{repo}:random-latest"))
    blobs = [folder / "published/blobs" / layer["digest"].replace(":", "/") for layer in manifest["layers"]]
    published = {path: member for path, member in _applied(blobs).items() if path.startswith("/opt/tree/")}
    assert set(published) == set(left), set(published) ^ set(left)
    assert any(member.islnk() for member in published.values())


def _applied(layers):
    """The entries that are left, by the rules of the OCI format. `crane export` misses some removals."""
    tree = {}
    for path in layers:
        with tarfile.open(path) as layer:
            for member in (member for member in layer if member.name.startswith("opt/tree")):
                name = f"/{member.name}".replace("/.wh.", "/")
                if not member.isdir():
                    tree = {
                        other: kept for other, kept in tree.items() if not f"{other}/".startswith(f"{name}/")
                    }
                if "/.wh." not in member.name:
                    tree[name] = member
    return tree
