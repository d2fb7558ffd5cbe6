"""Tiny images laid out as the vendors' are, with stubs in place of torch and the vendors' packages."""

import io
import subprocess
import tarfile
import zipfile
from pathlib import Path

import packaging
import yaml

from support.devices import docker
from support.mirror import wheel
from support.site import this_site
from vllm_kiln.patching.releases import Releases

VENV = "/torch/venv3/pytorch_infer"
SITE_PACKAGES = f"{VENV}/lib/python3.13/site-packages"
_COMMON = f"""
FROM {{os_image}}
RUN apt-get update -o Acquire::Languages=none \\
 && apt-get install --yes --no-install-recommends python3 \\
 && rm -rf /var/lib/apt/lists/* /var/cache/apt && python3 -m venv --without-pip {VENV}
COPY root /
ENTRYPOINT ["/bin/echo", "the vendor's own entrypoint"]
"""


def make_image(tag, dockerfile, files, folder):
    for name, content in {"Dockerfile": dockerfile, **{f"root{n}": c for n, c in files.items()}}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    docker("build", "--quiet", "--network=host", f"--tag={tag}", folder)
    return tag


def common_base(os_image, folder):
    """Python with an inactive venv, an environment script, and a variable that only .bashrc sets."""
    files = {
        "/opt/vendor/set_env.sh": 'export VENDOR_HOME=/opt/vendor LD_LIBRARY_PATH="/opt/vendor/lib:$LD_LIBRARY_PATH"\n',
        "/root/.bashrc": '[ -z "$PS1" ] && return\nexport ONLY_IN_BASHRC=\'a "b" $c\'\n',
    }
    for module in (packaging, yaml):  # vLLM brings these, and the plugin relies on them.
        sources = Path(module.__file__).parent.glob("*.py")
        files.update(
            {f"{SITE_PACKAGES}/{module.__name__}/{path.name}": path.read_bytes() for path in sources}
        )
    return make_image("vllm-kiln/test:vendor", _COMMON.format(os_image=os_image), files, folder)


def installed(name, version, files=None):
    with zipfile.ZipFile(io.BytesIO(wheel(name, version, files=files)[1])) as archive:
        return {f"{SITE_PACKAGES}/{path}": archive.read(path) for path in archive.namelist()}


def editable_vllm(version, files):
    tree = {f"/workspace/vllm/{name}": text for name, text in {"vllm/__init__.py": "", **files}.items()}
    return tree | installed("vllm", version, {"__editable__.vllm.pth": "/workspace/vllm\n"})


def real_files(version, *patterns):
    """What the built-in patches target, from vLLM's own release."""
    site = this_site(extra_python_indexes=())  # The tests' own index has a stub of that name.
    folder = Releases(site).published("vllm", version).folder
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {f"vllm/{path.relative_to(folder)}": path.read_text() for path in paths}


def saved_bytes(image, folder):
    """Every layer, the history and the configuration."""
    docker("save", "--output", folder / "saved.tar", image)
    with tarfile.open(folder / "saved.tar") as archive:
        return b"".join(archive.extractfile(member).read() for member in archive if member.isfile())


RPM_SPEC = """Name: greeting
Version: 1
Release: 1
Summary: A file
License: MIT
BuildArch: noarch
%description
A file.
%install
install -D /etc/debian_version %{buildroot}/usr/share/greeting
%files
/usr/share/greeting
"""
# Debian's own dnf with no apt-get beside it, and a repository of one package under /repository.
WITH_DNF = """
RUN apt-get update -o Acquire::Languages=none \\
 && apt-get install --yes --no-install-recommends createrepo-c dnf rpm \\
 && rm -rf /var/lib/apt/lists/* /var/cache/apt /usr/bin/apt-get \\
 && rpmbuild -bb --define '_rpmdir /repository' /greeting.spec && createrepo_c /repository
"""


def repository_files(image):
    command = ["docker", "run", "--rm", "--network=none", "--entrypoint=tar", image, "-c", "repository"]
    with tarfile.open(
        fileobj=io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)
    ) as archive:
        return {
            Path(member.name).name: archive.extractfile(member).read()
            for member in archive
            if member.isfile()
        }
