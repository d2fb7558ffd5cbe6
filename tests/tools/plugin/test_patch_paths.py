"""Diffs that real git and diff write, wherever people run them."""

import json
import os
import shutil
import subprocess

import pytest

from vllm_kiln_plugin.source_patches.__main__ import main
from vllm_kiln_plugin.source_patches.record import read_record, verify

RELEASE = {
    "__init__.py": "",
    "envs.py": "A = 1\n",
    "v1/core.py": "B = 1\n",
    "v1/old.py": "C = 1",
    "lora/a b.json": "{}\n",
    "tokenizers/__init__.py": "D = 1\n",
}
# Each runs beside a folder `vllm`, and prints a diff of all that `edit FOLDER` or `tweak FILE` does.
EDITS = """
    tweak() { echo 'SITE = 7' >> "$1"; }
    edit() {
        tweak $1/envs.py; tweak $1/v1/core.py; rm $1/v1/old.py; echo '[]' > "$1/lora/a b.json"
        mkdir $1/site; printf 'NEW = 1' > $1/site/new.py
    }
    commit() { git init -q; git add -A; git -c user.name=a -c user.email=a@example.com commit -qm a; }
    changes() { git add -A; git diff HEAD "$@"; }
    checkout() { mkdir -p $1.new/tests; mv vllm $1.new; mv $1.new $1; echo a > $1/tests/t.py; }
    S=venv/lib/python3.12/site-packages; install() { mkdir -p $S; mv vllm $S; }
    mnemonic='-c diff.mnemonicPrefix=true'
"""
WHOLE = {
    "git": "commit; edit vllm; changes",
    "index and work tree": "commit; edit vllm; git add -N .; git $mnemonic diff HEAD",
    "commit and index": "commit; edit vllm; git add -A; git $mnemonic diff --cached",
    "own prefixes": "commit; edit vllm; changes --src-prefix=old/ --dst-prefix=newer/",
    "git inside": "cd vllm; commit; edit .; changes",
    "git inside, mnemonic": "commit; cd vllm; edit .; git add -A; git $mnemonic diff HEAD --relative",
    "git, no prefix": "cd vllm; commit; edit .; changes --no-prefix",
    "larger repository": "checkout lib/vllm; commit; edit lib/vllm/vllm; tweak lib/vllm/tests/t.py; changes",
    "checkout in a repository": "checkout vllm; commit; edit vllm/vllm; tweak vllm/tests/t.py; changes",
    "git over a venv": "install; commit; edit $S/vllm; changes",
    "no index": "cp -r vllm mine; edit mine; git diff --no-index vllm mine",
    "no index, mnemonic": "cp -r vllm vllm.orig; edit vllm; git $mnemonic diff --no-index vllm.orig vllm",
    "edited copy": "cp -r vllm vllm_edited; edit vllm_edited; diff -ruN vllm vllm_edited",
    "backup": "cp -r vllm backup; edit vllm; TZ=America/Denver diff -ruN backup/ ./vllm/",
    "two copies": "cp -r vllm before; mv vllm after; edit after; diff -ruN before after",
    "from inside": "cp -r vllm orig; cd vllm; edit .; diff -ruN ../orig .",
    "two checkouts": "checkout vllm; cp -r vllm fork; edit fork/vllm; tweak fork/tests/t.py; diff -ruN vllm fork",
    "two releases": "checkout vllm-1.0; cp -r vllm-1.0 new; edit new/vllm; diff -ruN $PWD/vllm-1.0 $PWD/new",
    "installed": "install; cp -r $S/vllm $S/vllm.orig; edit $S/vllm; diff -ruN $PWD/$S/vllm.orig $PWD/$S/vllm",
    "installed, and a copy": "install; cp -r $S/vllm work; edit work; diff -ruN $PWD/$S/vllm $PWD/work",
    "with bytecode": "cp -r vllm x; edit x; mkdir x/__pycache__; printf '\\0' > x/__pycache__/a.pyc; diff -ruN vllm x",
}
ONE_FILE = {
    "Debian": "S=usr/dist-packages; install; F=$PWD/$S/vllm/v1/core.py; cp $F{,.orig}; tweak $F; diff -u $F{.orig,}",
    "copied out": "install; cp $S/vllm/v1/core.py .; tweak core.py; diff -u $PWD/$S/vllm/v1/core.py $PWD/core.py",
    "saved elsewhere": "cp vllm/v1/core.py saved.py; tweak vllm/v1/core.py; diff -u saved.py $PWD/vllm/v1/core.py",
    "fixed copy": "cd vllm; cp v1/core{,_fixed}.py; tweak v1/core_fixed.py; diff -u v1/core{,_fixed}.py",
    "one folder": "cd vllm; cp -r v1 v1.orig; tweak v1/core.py; diff -ru v1.orig v1",
    "from beside": "cp vllm/v1/core.py .; mkdir x; cd x; tweak ../core.py; diff -u ../vllm/v1/core.py ../core.py",
}


def files_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def bash(script, folder):
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(["bash", "-c", EDITS + script], cwd=folder, env=environment, capture_output=True)
    assert done.stderr == b""
    return done.stdout.decode()


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = tmp_path.resolve() / "site"
    for name, text in RELEASE.items():
        (site / "vllm" / name).parent.mkdir(parents=True, exist_ok=True)
        (site / "vllm" / name).write_text(text)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("KILN_HOME", str(tmp_path / "home"))
    return site


def apply(site, text):
    (site.parent / "p.patch").write_text(text)
    plan = {"format": 1, "versions": {"vllm": "1.0"}, "patches": [{"id": "p", "files": ["p.patch"]}]}
    (site.parent / "plan.json").write_text(json.dumps(plan))
    return main(["apply", str(site.parent / "plan.json")])


def edit_of(path, old="D = 1"):
    return f"--- {path}\n+++ {path}\n@@ -1 +1 @@\n-{old}\n+D = 2\n"


@pytest.mark.parametrize("way", [*WHOLE, *ONE_FILE])
def test_the_package_becomes_what_was_edited(site, tmp_path, way):
    work, wanted, replayed = (
        shutil.copytree(site, tmp_path / name) for name in ("work", "wanted", "replayed")
    )
    bash("edit vllm" if way in WHOLE else "tweak vllm/v1/core.py", wanted)
    assert apply(site, bash({**WHOLE, **ONE_FILE}[way], work)) == 0
    assert files_of(site) == files_of(wanted)
    assert [result.status for result in verify(tmp_path / "home")] == ["applied"]

    # The record holds git's usual form, which an earlier release's audit reads after a hotfix.
    (tmp_path / "recorded").write_text(read_record(tmp_path / "home")[0].text)
    bash("git apply --whitespace=nowarn ../recorded", replayed)
    assert files_of(replayed) == files_of(wanted)


def test_a_file_moves_between_two_copies(site, tmp_path):
    script = "cp -r vllm x; tweak x/envs.py; mv x/v1/old.py x/moved.py; git diff --no-index -M vllm x"
    assert apply(site, bash(script, shutil.copytree(site, tmp_path / "work"))) == 0
    assert (site / "vllm/moved.py").read_text() == "C = 1"
    assert not (site / "vllm/v1/old.py").exists()
    assert [result.status for result in verify(tmp_path / "home")] == ["applied"]


def test_an_installed_package_of_that_name_comes_first_and_a_target_settles_it(site, capsys):
    other = site / "tokenizers/__init__.py"
    own = site / "vllm/tokenizers/__init__.py"
    other.parent.mkdir()
    other.write_text("E = 1\n")
    assert apply(site, edit_of("tokenizers/__init__.py")) == 4
    assert "`Target: vllm`" in capsys.readouterr().err
    assert apply(site, "Target: vllm\n\n" + edit_of("tokenizers/__init__.py")) == 0
    assert other.read_text() == "E = 1\n"
    assert own.read_text() == "D = 2\n"
    assert apply(site, edit_of("tokenizers/__init__.py", "E = 1")) == 0
    assert other.read_text() == "D = 2\n"


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        (edit_of("/etc/hosts"), 2, "outside the package"),
        (edit_of("../envs.py"), 2, "outside the package"),
        (edit_of("v1/../../victim.py"), 2, "outside the package"),
        (edit_of("/x/site-packages/../victim.py"), 2, "outside the package"),
        (edit_of("/x/site-packages/vllm/../victim.py"), 2, "outside the package"),
        (edit_of("/x/vllm/envs.py", "A = 1") + edit_of("/victim.py"), 2, "outside the package"),
        (edit_of("/x/site-packages/victim.py"), 2, "changes nothing"),
        (edit_of("setup.py"), 2, "changes nothing"),
        ("Target: vllm\n\n--- /dev/null\n+++ b/tests/vllm/t.py\n@@ -0,0 +1 @@\n+a\n", 2, "changes nothing"),
        (edit_of("victim.py"), 2, "`Target:` line"),
        (edit_of("one/x.py") + edit_of("two/x.py"), 2, "Split it"),
        (edit_of("nowhere/x.py"), 4, "`Target: vllm`"),
        (edit_of("v1/gone.py"), 4, "vllm/v1/gone.py does not exist"),
    ],
    ids=lambda value: str(value).partition("\n")[0],
)
def test_other_paths_are_refused_and_nothing_is_written(site, capsys, text, code, message):
    (site / "victim.py").write_text("D = 1\n")
    before = files_of(site)
    assert apply(site, text) == code
    assert message in capsys.readouterr().err
    assert files_of(site) == before
