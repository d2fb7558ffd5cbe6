"""Real uv, with a main index and an extra one that answers 403 for the names that it lacks."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import requests

from support.mirror import PASSWORD, vllm_release, wheel
from support.site import this_site
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.locking.candidates import Candidate
from vllm_kiln.locking.index_relay import IndexRelay, serving
from vllm_kiln.locking.lock_file import read_lock
from vllm_kiln.patching.releases import Releases

VENDOR = """
    base = { image = "card", python = "3.12", glibc = "2.35" }
    vllm = { version = "0.32.0", source = "base" }
"""
OTHER_BYTES = {"web/__init__.py": "# another"}


@pytest.fixture
def main(site_mirror, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for release in (wheel("uv", "0.13.0"), wheel("web", "1.0"), wheel("web", "2.0"), vllm_release("0.32.0")):
        site_mirror.publish(release)
    site_mirror.publish(wheel("app", "1.0", ["web"]))
    return site_mirror


@pytest.fixture
def extra(main, new_mirror):
    mirror = new_mirror()
    mirror.status_if_absent = 403
    mirror.publish(wheel("ours", "1.0"))
    mirror.bare = f"https://{mirror.host}/simple"
    main.ca.write_text(main.ca.read_text() + mirror.ca.read_text())
    os.environ["PIP_EXTRA_INDEX_URL"] = mirror.index
    return mirror


@pytest.fixture
def lock(kiln, images, extra):
    """Returns the locked versions, and what was said."""

    def run(*packages, expect=0):
        run.path = (
            images.add("mine", f"{VENDOR}python.packages = {json.dumps(packages)}") / "linux-amd64.lock"
        )
        run.path.unlink(missing_ok=True)
        outcome = kiln("lock", "--images", images, "--device", "mine", "--platform", "amd64")
        assert outcome.code == expect, outcome.err
        assert run.path.exists() == (expect == 0), outcome.err
        assert PASSWORD not in outcome.out + outcome.err
        return {} if expect else {file.name: file.version for file in read_lock(run.path).python}, outcome.err

    return run


def say(text):
    with open(os.environ["KILN_CONFIG"], "a") as site:
        site.write(f"{text}\n")


def remedy_in(said):
    return "\n".join(said[said.index("[mirrors.python_packages]") :].splitlines()[:2])


@pytest.mark.parametrize("gives_hashes", [True, False])
def test_403_and_old_copies_stop_no_lock_download_or_patch_check(lock, extra, gives_hashes):
    extra.gives_hashes = gives_hashes
    extra.publish(wheel("web", "1.0"))
    versions, said = lock("app", "ours")
    assert versions == {"app": "1.0", "ours": "1.0", "web": "2.0"}
    assert "warning" not in said
    files = read_lock(lock.path).python
    packages = Packages(this_site())
    packages.fetch(files)
    assert packages.lacking(files) == []
    assert (Releases(this_site()).published("vllm", "0.32.0").folder / "timeouts.py").is_file()


def test_an_index_without_dates_costs_no_other_package_its_date_limit(lock, main, extra):
    main.publish(wheel("web", "3.0"), uploaded="2026-06-01")
    extra.publish(wheel("ours", "1.0", ["web", "our-core"]), uploaded=None)
    extra.publish(wheel("our-core", "1.0"), uploaded=None)
    assert lock("ours")[0]["web"] == "2.0"


def test_a_large_wheel_is_not_downloaded_to_read_what_it_needs(lock, extra):
    extra.serves_ranges = True
    extra.publish(wheel("ours", "2.0", ["web"], files={"ours/kernels": "0" * 2_000_000}))
    assert lock("ours")[0] == {"ours": "2.0", "web": "2.0"}
    assert extra.bytes_sent < 100_000


@pytest.mark.parametrize("needed", ["web", "web>=2"])
def test_an_old_release_that_the_main_index_lacks_stops_no_lock_of_a_public_package(
    lock, main, extra, needed
):
    main.publish(wheel("app", "2.0", [needed]))
    extra.publish(wheel("web", "0.5"))
    assert lock("app==2.0")[0] == {"app": "2.0", "web": "2.0"}


def test_what_a_private_package_needs_is_not_taken_for_an_old_copy(lock, main, extra):
    extra.publish(wheel("ours", "2.0", ["our-core"]))
    extra.publish(wheel("our-core", "1.0"))
    main.publish(wheel("our-core", "99"))
    assert '"our-core" = ' in lock("ours", expect=2)[1]


def test_a_public_namesake_never_replaces_a_private_package(lock, main):
    main.publish(wheel("ours", "99"))
    versions, said = lock("ours")
    assert versions == {"ours": "1.0"}
    assert "warning: ours 1.0 is from" in said
    assert "Only one index was searched for ours" in lock("ours>=2", expect=4)[1]
    assert not any("ours-99" in path for path in main.asked)


@pytest.mark.parametrize(
    ("version", "asked", "gives_hashes"),
    [
        ("2.0", "web", True),
        ("2.0", "web", False),
        ("99", "app", True),
        ("99", "web", True),
        ("99+cpu", "app", True),
    ],
)
def test_an_extra_index_replaces_a_public_package_only_when_told(lock, extra, version, asked, gives_hashes):
    extra.gives_hashes = gives_hashes
    extra.publish(wheel("web", version, files=OTHER_BYTES))
    say(remedy_in(lock(asked, expect=2)[1]))
    assert "warning" not in lock(asked)[1]
    web = read_lock(lock.path).python[-1]
    assert web.sha256 == extra._sha256(web.file)


def test_a_labelled_build_is_taken_with_a_warning(lock, extra):
    extra.publish(wheel("web", "1.0+cpu"))
    versions, said = lock("app")
    assert versions["web"] == "1.0+cpu"
    assert "warning: web 1.0+cpu is from" in said
    assert Releases(this_site()).published("web", "1.0+cpu").version == "1.0"


def test_a_tied_package_comes_from_no_other_index_whatever_the_strategy(lock, main, extra):
    os.environ["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    for name in ("ours", "ours-too"):
        main.publish(wheel(name, "99"))
    extra.publish(wheel("web", "99"))
    say(f'python_packages = {{ "our*" = "{extra.bare}", web = "https://{main.host}/simple/" }}')
    assert lock("ours", "web")[0] == {"ours": "1.0", "web": "2.0"}
    assert "no configured index has ours-too" in lock("ours", "ours-too", expect=2)[1]
    assert not any("ours" in path for path in main.asked)


@pytest.mark.parametrize(
    ("strategy", "asked", "version"),
    [
        ("unsafe-best-match", "web", "2.0"),
        ("unsafe-first-match", "web", "0.5"),
        ("unsafe-first-match", "web>1", "2.0"),
    ],
)
def test_uvs_strategy_is_honoured(lock, extra, strategy, asked, version):
    extra.publish(wheel("web", "0.5"))
    Path("uv.toml").write_text(f'index-strategy = "{strategy}"')
    assert lock(asked)[0] == {"web": version}


@pytest.mark.parametrize("strategy", ["first-index", "unsafe-best-match"])
@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_login_does_not_let_the_public_package_in(lock, main, extra, status, strategy):
    os.environ["UV_INDEX_STRATEGY"] = strategy
    main.publish(wheel("ours", "99"))
    extra.login = "builder:changed"
    extra.status_if_refused = status
    said = lock("ours", expect=3)[1]
    assert [part for part in (extra.host, f"answered {status}", "password") if part not in said] == []


def test_an_index_that_refuses_everything_for_lack_of_a_login_stops_the_lock(lock, main, extra):
    main.publish(wheel("ours", "99"))
    extra.status_if_refused = 403
    os.environ["PIP_EXTRA_INDEX_URL"] = extra.bare
    said = lock("ours", expect=3)[1]
    assert f"{extra.bare} answered 403 Forbidden to every request" in said
    assert "password" in said


@pytest.mark.parametrize("sign", ["its front page", "torch", "uv.toml"])
def test_an_open_index_that_has_nothing_for_the_device_stops_no_lock(lock, extra, sign):
    extra.login = None
    os.environ["PIP_EXTRA_INDEX_URL"] = extra.bare
    if sign == "its front page":
        extra.files["simple"] = b"<html></html>"
    elif sign == "torch":
        extra.publish(wheel("torch", "2.13.0+cpu"))
    else:
        Path("uv.toml").write_text(f'index = [{{ url = "{extra.bare}", ignore-error-codes = [403] }}]')
    versions, said = lock("web")
    assert versions == {"web": "2.0"}
    assert "403 Forbidden" not in said


def test_the_summary_names_the_index_of_each_new_package(lock, main, extra):
    said = lock("ours", "app")[1]
    assert f"From {extra.bare}: ours 1.0\n" in said
    assert f"From https://{main.host}/simple: app 1.0, uv 0.13.0, web 2.0\n" in said


def test_uvs_logins_serve_the_lock_and_the_download_and_reach_no_file_or_argument(lock, extra, monkeypatch):
    password = "Zq7xW/#@ü:"
    commands = []
    start = subprocess.Popen.__init__
    monkeypatch.setattr(
        subprocess.Popen,
        "__init__",
        lambda self, words, **more: commands.append(words) or start(self, words, **more),
    )
    extra.login = f"me@corp:{password}"
    del os.environ["PIP_EXTRA_INDEX_URL"]
    os.environ.update(UV_INDEX=f"our-team={extra.bare}", UV_INDEX_OUR_TEAM_USERNAME="me@corp")
    os.environ.update(UV_INDEX_OUR_TEAM_PASSWORD="Zq7xW/wrong", https_proxy="http://127.0.0.1:9")
    os.environ.update(http_proxy="http://127.0.0.1:9", no_proxy="localhost")
    refusal = lock("ours", expect=3)[1]
    os.environ["UV_INDEX_OUR_TEAM_PASSWORD"] = password
    said = lock("ours")[1]
    Packages(this_site()).fetch(read_lock(lock.path).python)
    files = [lock.path, *filter(Path.is_file, Path(os.environ["KILN_CACHE_DIR"]).rglob("*"))]
    assert commands
    assert "Zq7xW" not in f"{refusal} {said} {commands} {[file.read_bytes() for file in files]}"


def test_two_indexes_on_one_host_each_get_their_own_login(main):
    main.login = "token:"
    site = this_site(extra_python_indexes=(f"https://token@{main.host}/team/1/simple",))
    statuses = [
        Packages(site).session.get(f"https://{main.host}/{path}/web").status_code
        for path in ("team/1", "simple")
    ]
    assert statuses == [200, 401]


def test_the_relay_lists_packages_only_for_who_knows_its_path():
    relay = IndexRelay(lambda place, name: [Candidate(name, "1.0", None)], lambda candidate: "")
    with serving(relay):
        assert requests.get(f"{relay.address(0)}/ours/").status_code == 200
        assert requests.get(f"http://127.0.0.1:{relay.server_port}/other/0/ours/").status_code == 404


def test_a_download_passes_over_other_bytes_under_the_locked_name(lock, extra):
    lock("web", "ours")
    extra.gives_hashes = False
    extra.publish(wheel("web", "2.0", files=OTHER_BYTES))
    files = read_lock(lock.path).python
    packages = Packages(this_site())
    packages.fetch(files)
    assert packages.lacking(files) == []
