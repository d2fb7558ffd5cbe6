import base64
import difflib
import hashlib
import itertools
import json
import os
import random
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source, source_hash, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace

import pytest

from vllm_kiln_plugin.source_patches import hunks, syntax
from vllm_kiln_plugin.source_patches.__main__ import answer, main
from vllm_kiln_plugin.source_patches.check import check_plan
from vllm_kiln_plugin.source_patches.diffs import parse_diff
from vllm_kiln_plugin.source_patches.errors import PatchError
from vllm_kiln_plugin.source_patches.hunks import apply_hunks, is_applied, split_lines
from vllm_kiln_plugin.source_patches.patch_files import load_patch
from vllm_kiln_plugin.source_patches.plans import load_plan
from vllm_kiln_plugin.source_patches.record import patched_files, read_record, verify

OLD = "def f(x):\n    a = 0\n    b = 0\n    c = 0\n\n    y = g(x, 'k')\n    return y + 1\n\n\nZ = 1\n"
NEW = OLD.replace("+ 1", "+ 2")


def diff(old=OLD, new=NEW, names=("a/toy/m.py", "b/toy/m.py"), context=3):
    lines = difflib.unified_diff(split_lines(old), split_lines(new), *names, n=context)
    return "".join(
        line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in lines
    )


def mail(body):
    head = (
        f"From {'a' * 40} Mon Sep 17 00:00:00 2001\nSubject: Fix\n\nTarget: speed\n---\n toy/m.py | 2 +-\n\n"
    )
    return f"{head}diff --git a/toy/m.py b/toy/m.py\nindex 1..2 100644\n{body}-- \n2.39.5\n\n"


def outside(path):
    return diff(names=(f"a/{path}", f"b/{path}"))


class Site:
    def __init__(self, root):
        self.root = root
        self.home = root / "home"
        self.package = root / "site/toy"
        self.module = self.package / "m.py"
        self.record = root / "site/toy_dist-1.0.dist-info/RECORD"
        self.package.mkdir(parents=True)
        self.record.parent.mkdir()
        (self.package / "__init__.py").write_text("raise RuntimeError('imported')\n")
        self.module.write_text(OLD)
        self.record.write_text("toy/__init__.py,,\ntoy/m.py,sha256=old,1\n")
        self.record.with_name("METADATA").write_text("Name: toy-dist\nVersion: 1.0+cpu\n")
        self.record.with_name("top_level.txt").write_text("toy\n")

    def plan(self, patches, inherited=False, **versions):
        files = {}
        for name, text in patches.items():
            (self.root / f"{name}.patch").write_bytes(text.encode())
            files.setdefault(name.partition("@")[0], []).append(f"{name}.patch")
        entries = [{"id": key, "files": names, "inherited": inherited} for key, names in files.items()]
        (self.root / "plan.json").write_text(
            json.dumps({"format": 1, "versions": versions, "patches": entries})
        )
        return self.root / "plan.json"

    def apply(self, patches, **options):
        return main(["apply", str(self.plan(patches, **options))])

    def statuses(self):
        return [result.status for result in verify(self.home)]

    def snapshot(self):
        files = [*self.package.parent.rglob("*"), *self.home.glob("*")]
        return {path: path.is_file() and (path.read_bytes(), path.stat().st_ino) for path in files}


@pytest.fixture
def site(tmp_path, monkeypatch):
    made = Site(tmp_path.resolve())
    # Without this Python's own packages, all of which would be read in the search for toy's distribution.
    monkeypatch.setattr(
        sys, "path", [str(made.package.parent), *(p for p in sys.path if "site-packages" not in p)]
    )
    monkeypatch.setenv("KILN_HOME", str(made.home))
    return made


FORMS = {
    "bare": diff(),
    "no-prefix": diff(names=("toy/m.py", "toy/m.py")),
    "timestamps": diff(names=("toy/m.py.orig\t2026-01-01 10:00:00", "toy/m.py\t2026-01-01 10:00:01")),
    "two-trees": diff(names=("old/toy/m.py", "new/toy/m.py")),
    "crlf-bom": "\ufeff" + ("Target: toy\nVersions: ==1.0\n\n" + diff()).replace("\n", "\r\n"),
    "stripped": diff(context=2).replace("\n \n", "\n\n").rstrip(),
    "spaces-at-the-end": diff() + "  \n",
    "mails": mail(diff(OLD, OLD.replace("+ 1", "+ 5"))) + mail(diff(OLD.replace("+ 1", "+ 5"), NEW)),
    "pull-request": outside("docs/x.md") + diff() + outside("tests/t.py"),
    "offset": diff("\n" * 9 + OLD, "\n" * 9 + NEW),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_applies_once(site, form):
    assert site.apply({"p": FORMS[form]}) == 0
    before = site.snapshot()
    assert site.apply({"p": FORMS[form]}) == 0
    assert site.module.read_text() == NEW
    assert site.snapshot() == before
    assert site.statuses() == ["applied"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hello\n", "no unified diff"),
        ("".join(f"\x1b[1m{line}\x1b[m\n" for line in diff().splitlines()), "--no-color"),
        ("Id: other\n\n" + diff(), "Make them agree"),
        ("Format: 2\n\n" + diff(), "Upgrade"),
        ("Versions: new\n\n" + diff(), "not a range"),
        ("Target: toy\nVersion: ==1\n\n" + diff(), "not a header key"),
        (diff() + "+more\n", "longer than"),
        (diff().replace("-    return y + 1\n", ""), "do not add up"),
        (diff().replace("+ 2", "+ 1"), "changes nothing"),
        (outside("toy/../x.py"), "outside the package"),
        (diff() + outside("csrc/k.cu"), "needs compiling"),
        (diff() + outside("vllm/x.py"), "Split it"),
        ("diff --git a/toy/b b/toy/b\nGIT binary patch\nliteral 1\n", "binary"),
        ("diff --git a/toy/l b/toy/l\nnew file mode 120000\n", "symlink"),
    ],
)
def test_every_bad_file_is_named(site, text, message):
    site.plan({"p": text, "q": text})
    with pytest.raises(PatchError) as raised:
        answer(str(site.root / "p.patch"), str(site.root / "q.patch"))
    assert raised.value.exit_code == 2
    assert [message in line for line in str(raised.value).splitlines()] == [True, True]


def test_a_description_gives_header_and_notices(site):
    site.plan({"p@1": "Reason: one\n  two\n\n" + diff() + outside("tests/t.py")})
    [patch] = answer(str(site.root / "p@1.patch"))["patches"]
    assert [patch[key] for key in ("id", "target", "reason", "paths")] == [
        "p",
        "toy",
        "one two",
        ["toy/m.py"],
    ]
    assert "tests/t.py" in patch["notices"][0]


@pytest.mark.parametrize(
    "path", ["requirements/common.txt", "requirements-cpu.txt", "setup.py", "pyproject.toml", "other/x.py"]
)
def test_a_change_that_the_image_would_lack_stops_until_the_patch_drops_it(site, capsys, path):
    body = "Target: toy\n\n" + diff() + outside(path)
    assert site.apply({"p": body}) == 2
    assert capsys.readouterr().err.endswith(f"Drop: {path}\n")
    assert site.module.read_text() == OLD
    assert site.apply({"p": f"Drop: {path}\n{body}"}) == 0
    assert site.statuses() == ["applied"]


def test_a_lost_change_is_found_where_only_the_image_can_tell_the_target(site, capsys):
    vllm = site.package.with_name("vllm")
    vllm.mkdir()
    (vllm / "__init__.py").touch()
    assert site.apply({"p": diff() + outside("six.py")}) == 2
    assert "Drop: six.py" in capsys.readouterr().err


def test_drop_takes_patterns_and_stays_out_of_the_record(site):
    changes = diff() + outside("requirements/cpu.txt") + outside("setup.py")
    assert site.apply({"p": "Drop: requirements/*, setup.py\n" + mail(changes)}) == 0
    assert "Drop" not in read_record(site.home)[0].text


@pytest.mark.parametrize(
    "path", ["README.md", ".buildkite/x.py", "requirements/test.txt", "docker/Dockerfile"]
)
def test_a_change_that_no_installation_has_needs_no_drop(site, path):
    assert site.apply({"p": diff() + outside(path)}) == 0


def test_a_recorded_patch_is_verified_whatever_it_dropped(site):
    site.apply({"p": diff()})
    record = json.loads((site.home / "source-patches.json").read_text())
    record["patches"][0]["text"] += outside("setup.py")
    (site.home / "source-patches.json").write_text(json.dumps(record))
    assert site.statuses() == ["applied"]


def test_new_modes_are_applied(site):
    def executable(path):
        return f"diff --git a/{path} b/{path}\nold mode 100644\nnew mode 100755\n"

    first = executable("toy/__init__.py") + executable("toy/m.py") + diff()
    assert site.apply({"first": first, "second": diff(NEW, NEW + "Y = 2\n")}) == 0
    assert site.module.stat().st_mode & 0o777 == 0o755
    assert (site.package / "__init__.py").stat().st_mode & 0o777 == 0o755
    assert Path(cache_from_source(site.package / "__init__.py")).exists()


def test_files_are_made_renamed_and_deleted(site):
    site.module.chmod(0o750)
    rename = "diff --git a/toy/m.py b/toy/n.py\nrename from toy/m.py\nrename to toy/n.py\n"
    make = diff("", "A = 1", ("/dev/null", "b/toy/sub/a.py"))
    assert site.apply({"rename": rename, "make": make}) == 0
    assert (site.package / "sub/a.py").read_text() == "A = 1"
    assert (site.package / "n.py").stat().st_mode & 0o777 == 0o750
    assert site.apply({"delete": diff("A = 1", "", ("a/toy/sub/a.py", "/dev/null"))}) == 0
    assert {path.name for path in site.package.iterdir()} == {"__init__.py", "n.py", "__pycache__"}
    assert site.statuses() == ["applied"] * 3
    assert "toy/m.py" not in site.record.read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            diff(NEW.replace("Z", "Q"), "#\n" + NEW.replace("Z = 1", "Q = 2"), context=1),
            "toy/m.py: hunk 2 of 2",
        ),
        (diff(NEW, NEW.replace("+ 2", "+")), "no longer compile"),
        (outside("toy/gone.py"), "does not exist"),
        ("Versions: >=2\n\n" + diff(), "is for toy >=2"),
        (diff(), "already there"),
    ],
)
def test_a_misfit_changes_nothing(site, capsys, text, message):
    before = site.snapshot()
    assert site.apply({"good": diff(), "bad": text}) == 4
    error = capsys.readouterr().err
    assert "Patch bad does not fit toy 1.0+cpu" in error
    assert message in error
    assert 'remove_patches = ["bad"]' in error
    assert site.snapshot() == before


def test_a_failed_write_is_rolled_back(site):
    site.home.write_text("not a folder")
    before = site.snapshot()
    assert site.apply({"p": diff()}) == 1
    assert site.snapshot() == before


def test_ranges_pick_a_file_and_inherited_patches_are_skipped(site):
    old = "Versions: <2\n\n" + diff(OLD, OLD.replace("+ 1", "+ 9"))
    patches = {"p@1": old, "p@2": "Versions: >=2\n\n" + diff(), "old": old, "same": diff()}
    assert site.apply(patches, inherited=True, toy="2.0") == 0
    assert site.module.read_text() == NEW
    assert site.statuses() == ["applied", "out-of-range", "upstream"]


def test_stacked_patches_are_verified_and_come_back_after_a_reinstall(site):
    assert site.statuses() == []
    patches = {"p": diff(), "q": diff(NEW, NEW.replace("+ 2", "+ 3"))}
    assert site.apply({"p": diff()}) == site.apply(patches) == site.apply(patches) == 0
    assert patched_files(site.home) == {str(site.module)}
    site.module.write_text("# note\n" + site.module.read_text())
    assert site.statuses() == ["applied", "applied"]
    site.module.write_text(OLD)
    assert site.statuses() == ["failed", "failed"]
    assert site.apply(patches) == 0
    assert "+ 3" in site.module.read_text()


def test_links_mode_bytecode_and_record(site):
    site.module.chmod(0o640)
    os.link(site.module, site.root / "cached")
    assert site.apply({"p": diff()}) == 0
    assert (site.root / "cached").read_text() == OLD
    assert site.module.stat().st_mode & 0o777 == 0o640
    assert Path(cache_from_source(site.module)).read_bytes()[4:16] == b"\3\0\0\0" + source_hash(NEW.encode())
    scope = {"g": lambda *_: 0}
    exec(SourceFileLoader("m", str(site.module)).get_code("m"), scope)
    assert scope["f"](0) == 2
    digest = base64.urlsafe_b64encode(hashlib.sha256(NEW.encode()).digest()).decode().rstrip("=")
    assert f"toy/m.py,sha256={digest},{len(NEW)}\n" in site.record.read_text()


def test_an_editable_install_is_found_by_its_finder(site, monkeypatch):
    tree = site.package.rename(site.root / "checkout")
    assert site.apply({"p": diff()}) == 4
    spec = spec_from_file_location("toy", tree / "__init__.py")
    finder = SimpleNamespace(find_spec=lambda name, *_: spec if name == "toy" else None)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, finder])
    assert site.apply({"p": diff()}) == 0
    assert (tree / "m.py").read_text() == NEW


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(
    ("text", "status"),
    [
        (OLD.replace("a = 0", "a = (0)  # note") + "def other(): ...\n", "ok"),
        (OLD.replace("a = 0", "a = 7"), "changed"),
        (OLD.replace("+ 1", "- 1"), "conflict"),
        (NEW, "upstream"),
        (NEW.replace("(x, 'k')", '(\n        x,  # why\n        "k",\n    )'), "upstream"),
        (None, "missing"),
    ],
)
def test_check(site, text, status, version):
    release = site.root / "release"
    release.mkdir()
    if text:
        (release / "m.py").write_text(text)
    plan = load_plan(site.plan({"p": "Versions: <2\n\n" + diff()}, inherited=True))
    [finding] = check_plan(plan, {"toy": (release, version)}, {"toy": site.package})
    assert finding["status"] == status
    assert finding["in_range"] == (version == "1.0")
    assert finding["fails_build"] == (version == "1.0" and status in ("conflict", "missing"))
    assert ("+    a = 7" in finding["detail"]) == (status == "changed")
    assert not text or (release / "m.py").read_text() == text
    assert check_plan(plan, {})[0]["status"] == "missing"


def functions(count, changed=()):
    return "".join(
        f"def f{n}(x):\n    y = x\n    return y + {n}{' + 1' * (n in changed)}\n\n\n" for n in range(count)
    )


def test_a_file_is_compiled_once_for_all_its_patches_and_a_broken_one_is_named(site, monkeypatch):
    texts = [functions(40, range(n)) for n in range(31)]
    patches = {f"p{n}": diff(*pair) for n, pair in enumerate(itertools.pairwise(texts))}
    site.module.write_text(texts[0])
    read = []
    for name, real in (("compile_source", syntax.compile_source), ("_parse", syntax._parse)):
        monkeypatch.setattr(
            syntax, name, lambda text, *more, real=real: read.append(text) or real(text, *more)
        )

    def statuses(patches):
        return [
            found["status"]
            for found in check_plan(load_plan(site.plan(patches)), {"toy": (site.package, "1")})
        ]

    assert statuses(patches) == ["ok"] * 30
    assert read == [texts[-1]]
    broken = {"broken": diff(texts[0], texts[0].replace("y + 38", "y +"))}
    assert statuses(broken | patches) == ["conflict"] + ["ok"] * 30


def test_each_hunk_is_sought_near_its_own_line(monkeypatch):
    tried = []
    real = hunks._nearest_first
    monkeypatch.setattr(hunks, "_nearest_first", lambda *span: (tried.append(at) or at for at in real(*span)))
    old = functions(300)
    new = functions(300, range(300))
    above = "# note\n" * 50
    [change] = parse_diff(diff(old, new, context=1))
    assert apply_hunks(change.hunks, above + old) == above + new
    assert len(tried) < len(change.hunks) + 2 * 51


def test_round_trip_against_difflib():
    rng = random.Random(7)
    words = ["a\n", "b\n", "\n", "-- x\n", "++ y\n", "@@ z\n", "\f\n", "é\n"]
    for _ in range(1000):
        lines = rng.choices(words, k=rng.randrange(30))
        old = "".join(lines) + rng.choice(["", "end"])
        for _ in range(rng.randint(1, 4)):
            at = rng.randint(0, len(lines))
            lines[at : at + rng.randrange(3)] = rng.choices(words, k=rng.randrange(3))
        new = "".join(lines) + rng.choice(["", "end"])
        context = rng.randrange(4)
        if old != new:
            [change] = parse_diff(diff(old, new, context=context))
            assert apply_hunks(change.hunks, old) == new
            assert apply_hunks([hunk.reverse() for hunk in change.hunks], new) == old


def test_an_insertion_that_still_fits_is_seen_as_applied():
    old = "a\n" * 3
    new = "a\n" * 3 + "b\n" + "a\n" * 3
    [change] = parse_diff(diff(old, new))
    assert not is_applied(change.hunks, old)
    assert is_applied(change.hunks, new)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_patch_is_the_same_however_it_was_saved(tmp_path, encoding):
    text = f"Target: toy\nReason: Café\n\n{diff()}"
    (tmp_path / "a.patch").write_text(text, encoding, newline="\r\n")
    assert load_patch(tmp_path / "a.patch").text == text


def test_a_cut_off_utf_16_patch_is_refused(tmp_path):
    (tmp_path / "a.patch").write_bytes(f"Target: toy\n\n{diff()}".encode("utf-16")[:-1])
    with pytest.raises(PatchError, match="is not UTF-16-LE text"):
        load_patch(tmp_path / "a.patch")
