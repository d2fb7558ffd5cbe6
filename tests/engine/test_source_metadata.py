"""A build backend runs in a real container, with real setuptools and a Python from conda-forge."""

import os

import pytest

from support.mirror import tarball
from support.site import this_site
from vllm_kiln.devices.schema import DEFAULT_OS
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.errors import BuildError
from vllm_kiln.locking.source_reader import SourceArchive, SourceReader

# It reports what it can see as its requirements, and asks for a build tool only once it runs.
SETUP = """
import os, sys, setuptools
seen = [f"python=={{sys.version_info.major}}.{{sys.version_info.minor}}"]
seen += ["the-token"] if "TEAM_TOKEN" in os.environ else []
seen += ["the-users-folder"] if os.path.exists({folder!r}) else []
seen += ["a-network"] if open("/proc/net/route").readlines()[1:] else []
setuptools.setup(name="old", version="1.0", install_requires=seen, setup_requires=["six"])
"""


def read(files, folder):
    (folder / "old.tar.gz").write_bytes(tarball({f"old/{name}": text for name, text in files.items()}, "gz"))
    packages = Packages(this_site())
    archive = SourceArchive("old.tar.gz", packages.add(folder / "old.tar.gz"))
    return SourceReader(packages, DEFAULT_OS).read(archive, "3.12.0", with_tools=True)


def test_a_backend_sees_the_images_python_and_nothing_of_the_users(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "TEAM_TOKEN", "made-up")
    metadata, tools = read({"setup.py": SETUP.format(folder=str(tmp_path))}, tmp_path)
    assert metadata.get_all("Requires-Dist") == ["python==3.12"]
    assert tools == ["setuptools", "six"]


@pytest.mark.large
def test_a_backend_that_fails_is_quoted(tmp_path):
    with pytest.raises(BuildError, match="no compiler here"):
        read({"setup.py": "raise SystemExit('no compiler here')"}, tmp_path)
