"""The keys of `device.toml`. One model describes both a single file and the result of `extends`."""

from __future__ import annotations

import re
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from vllm_kiln._util.platforms import PLATFORMS, parse_platform
from vllm_kiln._util.tables import Adds, ImagePath, Line, Table, matching
from vllm_kiln._util.user_files import user_path
from vllm_kiln.devices import team_checks, values
from vllm_kiln.devices.team_checks import TeamCheck
from vllm_kiln.devices.values import (
    CondaSpec,
    ExistingPath,
    ImageReference,
    PackagePattern,
    PackageRequirement,
    PatchEntry,
    ServeArguments,
    Variables,
    VersionRange,
    VersionText,
)
from vllm_kiln.errors import UsageError
from vllm_kiln.host.hardware import Hardware
from vllm_kiln.site.scan_policy import ScanPolicy

DEFAULT_OS = "debian:trixie-slim"


def _secret(text: str, info: ValidationInfo) -> str:
    """A secret's file is read only by a build, so a machine that lacks it can still plan one."""
    keys = {}
    for part in text.split(","):
        key, _, value = part.partition("=")
        keys[key] = value
    name = keys.pop("id", "")
    kind = keys.pop("type", "")
    file = keys.pop("src", "") or keys.pop("source", "")
    variable = keys.pop("env", "")
    if keys or not re.fullmatch(r"[\w.-]+", name) or (file and variable):
        raise ValueError('must be "id=NAME,src=FILE" or "id=NAME,env=VARIABLE", and never the secret itself.')
    if file and kind != "env":
        folder = info.context["folder"] if info.context else Path()
        return f"id={name},src={user_path(file, folder)}"
    return f"id={name},env={variable or file or name}"


class Base(Table):
    """The base image: one that the tool makes from an OS image and conda packages, a vendor's, or your Dockerfile's."""

    os_image: ImageReference = DEFAULT_OS
    """The OS under the tool's own base, with glibc 2.36 or newer. The default is made from Debian's locked packages."""
    conda: Annotated[list[CondaSpec], Adds(values.conda_name)] = []
    """The conda-forge packages of the tool's own base, such as Python, PyTorch and tini."""
    image: ImageReference = ""
    """A vendor's image to build on, in place of the tool's own base."""
    arm64_image: values.OptionalImage = ""
    """The vendor's image for arm64, if it has another name."""
    dockerfile: values.OwnFile = ""
    """Your own Dockerfile, which is built as the base."""
    context: values.OwnPath = ""
    """Its build context. The default is its folder."""
    target: Annotated[str, matching(r"(\w[\w.-]*)?", "a stage's name")] = ""
    """The stage of it to build. The default is the last."""
    build_args: Variables = {}
    """Its build arguments. Secrets are refused."""
    contexts: dict[values.ContextName, values.NamedContext] = {}
    """Its named contexts, as for `docker build --build-context`: a folder, or `"docker-image://IMAGE"`."""
    secrets: list[Annotated[Line, AfterValidator(_secret)]] = []
    """Its secrets, as for `docker build --secret`: `"id=NAME,src=FILE"` or `"id=NAME,env=VARIABLE"`."""
    pull: bool = True
    """Set it to `false` if no registry has the vendor's image."""
    obtain: Line = ""
    """A sentence that says where to get the vendor's image. It is shown when the image is missing."""
    venv: ImagePath = ""
    """The path of the virtual environment in the vendor's image."""
    env_scripts: list[Annotated[Line, matching(r"(\??/.*)?", "an absolute path in the image")]] = []
    """Scripts in the vendor's image that set its environment variables. One that starts with `?` is optional."""
    keep_headers: bool = False
    """Keep conda's C headers, for an image that compiles code."""
    requires: dict[PackagePattern, VersionRange] = {}
    """Version ranges for the base's packages, as in `{ torch = ">=2.5" }`. `""` removes an inherited range."""
    python: Annotated[str, matching(r"(3\.\d+(\.\d+)?)?", 'a Python version such as "3.12"')] = ""
    """The Python version of the vendor's image, so that `lock` works without that image."""
    glibc: Annotated[str, matching(r"(2\.\d+)?", 'a glibc version such as "2.35"')] = ""
    """The glibc version of the vendor's image, so that `lock` works without that image."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Base:
        if self.image and self.dockerfile:
            raise ValueError("give image or dockerfile, not both. The Dockerfile's FROM names its own base.")
        return self


class VllmTree(Table):
    """vLLM from somewhere other than the package index. Give one of `path`, `url` and `git`."""

    path: ExistingPath = ""
    """A local source tree, source archive or wheel."""
    url: Annotated[Line, matching(r"https?://\S+", "an http(s) URL"), AfterValidator(values.address)] = ""
    """The URL of a source archive or wheel."""
    git: Annotated[Line, matching(r"[\w/.~]\S*", "a git URL")] = ""
    """The URL of a git repository."""
    ref: Annotated[str, matching(r"\w[\w./+-]*", "a branch, tag or commit")] = ""
    """The branch, tag or commit to take from `git`."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> VllmTree:
        if sum(map(bool, (self.path, self.url, self.git))) != 1 or (self.ref and not self.git):
            raise ValueError("give exactly one of path, url and git; ref goes with git.")
        return self


def _source(value: Any, info: ValidationInfo) -> Any:
    """Choose the union's member here, so that a mistake gets one message instead of one for each member."""
    if isinstance(value, dict):
        return VllmTree.model_validate(value, context=info.context)
    if value not in ("base", "wheel", "sdist") and not isinstance(value, VllmTree):
        raise ValueError('must be "base", "wheel", "sdist", or a table such as { path = "../vllm" }.')
    return value


class Vllm(Table):
    """Which vLLM to install, and how to patch it."""

    version: VersionText = ""
    """The vLLM release, in quotes, as in `"0.32.0"`. Every device must set or inherit it, or a `commit`."""
    commit: Annotated[
        str, matching(r"[0-9a-fA-F]{7,40}", "a commit id of 7 to 40 characters"), AfterValidator(str.lower)
    ] = ""
    """A commit on vLLM's main branch, in place of a release. The image gets vLLM's own wheel of that commit."""
    source: Annotated[Literal["base", "wheel", "sdist"] | VllmTree, BeforeValidator(_source)] = "sdist"
    """Where vLLM comes from: the index's sdist or wheel, the vendor's base, or a `[vllm.source]` table."""
    base_versions: list[VersionText] = []
    """Other version numbers that mean the same release in a vendor's base, such as `0.11.1.dev0`."""
    local_version: Annotated[str, matching(r"[a-z0-9.]*", "a local version label such as cpu")] = ""
    """The label after `+` in the installed version, such as `cpu`."""
    build_packages: Annotated[list[PackageRequirement], Adds(values.package_name)] = []
    """Python packages that building vLLM needs. They do not stay in the image."""
    build_env: Variables = {}
    """Environment variables that building vLLM needs. They do not stay in the image."""
    patches: Annotated[
        list[PatchEntry], AfterValidator(values.with_distinct_names), Adds(values.patch_id, "remove_patches")
    ] = []
    """Patches to apply, in order: `.patch`, `.diff` or `.py` files, or the ids of built-in patches."""
    remove_patches: list[Line] = []
    """Inherited patches to remove."""

    @property
    def tree(self) -> VllmTree | None:
        return self.source if isinstance(self.source, VllmTree) else None

    @property
    def has_source_tree(self) -> bool:
        """A `[vllm.source]` table names a tree or a source archive, and not a wheel."""
        return self.tree is not None and not self.tree.path.endswith(".whl")


class Kernels(Table):
    """vLLM's own CPU kernels, compiled from its source."""

    instruction_sets: list[Literal["avx2", "avx512", "amx"]] = []
    """The instruction sets to compile the kernels for."""
    patches: list[ExistingPath] = []
    """Diffs to apply to vLLM's source tree before the kernels are compiled."""


Conflict = Annotated[str, matching(r"[\w.-]+ needs [\w.*-]+", 'a conflict such as "vllm-ascend needs torch"')]


class Python(Table):
    """The Python packages that are installed with vLLM."""

    packages: Annotated[list[values.PackageEntry], Adds(values.package_name, "remove_packages")] = []
    """Packages to add, as pip takes them: `orjson>=3`, `vllm[audio]`, a project's folder, a wheel or `git+URL@REF`."""
    requirements: Annotated[list[values.OwnFile], Adds()] = []
    """Requirements files, whose lines are added to `packages`."""
    constraints: Annotated[list[PackageRequirement], Adds(values.package_name)] = []
    """Limits on versions, such as `numpy<3`. They add no package."""
    remove_packages: list[PackagePattern] = []
    """Inherited entries of `packages` to remove."""
    exclude: Annotated[list[PackagePattern], Adds()] = []
    """Names or patterns of packages to leave out, even if another package requires them."""
    forbidden: Annotated[list[PackagePattern], Adds()] = []
    """Name patterns, such as `nvidia-*`. A package that matches fails the lock or the audit."""
    protected: Annotated[list[PackagePattern], Adds()] = []
    """Name patterns, such as `torch*`. The build fails if it changes a matching package of the base."""
    released_before: date | None = None
    """Ignore releases after this date, as in `2026-11-01`. The default is 14 days after vLLM's release."""
    conflicts: Annotated[list[Conflict], Adds()] = []
    """Requirements that may stay unmet, as in `"vllm-ascend needs torch"`. Any other conflict fails."""
    setup_scripts: Annotated[list[values.OwnFile], Adds(lambda path: Path(path).name)] = []
    """Bash scripts that run as root after the install steps, with no network."""

    @model_validator(mode="before")
    @classmethod
    def _with_included_files(cls, keys: Any) -> Any:
        """Move each `-r FILE` from `packages` to `requirements`."""
        if not isinstance(keys, dict):
            return keys
        packages = keys.get("packages", [])
        files = keys.get("requirements", [])
        if not isinstance(packages, list) or not isinstance(files, list):
            return keys
        included = [values.included_file(entry) for entry in packages if values.included_file(entry)]
        if not included:
            return keys
        return {
            **keys,
            "requirements": files + included,
            "packages": [entry for entry in packages if not values.included_file(entry)],
        }

    @model_validator(mode="after")
    def _with_their_lines(self, info: ValidationInfo) -> Python:
        """Add the lines of the requirements files to `packages` and `constraints`."""
        table = self
        for file in map(Path, self.requirements):
            folder = user_path(info.context["folder"]) if info.context else file.parent
            found = values.read_requirements_file(file, folder)
            lines = {
                "packages": table.packages + found.wanted,
                "constraints": table.constraints + found.constraints,
            }
            table = table.model_copy(update=lines)
        return table


FilePattern = Annotated[
    str,
    matching(r"!?[^/!\s\\][^\n\\]*(?<!/)", 'a pattern of files in site-packages, such as "numba/tests/*"'),
]


class Trim(Table):
    """What to leave out of the Python packages, to make the image smaller."""

    drop: Annotated[list[FilePattern], Adds()] = []
    """Patterns of files to delete."""
    skip_bytecode: Annotated[list[FilePattern], Adds()] = []
    """Patterns of files that get no bytecode. Python then compiles them at each import."""
    strip_symbols: bool = False
    """Remove the symbols that only a debugger needs from shared libraries."""


SystemPackage = Annotated[str, matching(r"[a-zA-Z0-9][\w.+:=~-]*", "the name of a system package")]


class System(Table):
    """Packages of the operating system."""

    packages: Annotated[list[SystemPackage], Adds()] = []
    """Packages to install with apt or dnf, whichever the base has."""
    apt: Annotated[list[SystemPackage], Adds()] = []
    """Packages to install only if the base has apt."""
    dnf: Annotated[list[SystemPackage], Adds()] = []
    """Packages to install only if the base has dnf."""

    @property
    def by_manager(self) -> list[tuple[str, str]]:
        """Each package with the manager that installs it."""
        for_apt = [("apt", name) for name in self.packages + self.apt]
        for_dnf = [("dnf", name) for name in self.packages + self.dnf]
        return for_apt + for_dnf


class Step(Table):
    """Install steps, which run in order after vLLM's. Each has one of `package`, `source` and `script`."""

    package: PackageRequirement = ""
    """A requirement or a wheel to install. The lock records its hash."""
    source: ExistingPath = ""
    """A source tree to build offline with `vllm.build_packages`, and install."""
    script: ExistingPath = ""
    """A bash script to run as root, with access to the network."""
    env: Variables = {}
    """Environment variables for this step only."""
    no_deps: bool = False
    """Install `package` without its dependencies."""

    @model_validator(mode="after")
    def _does_one_thing(self) -> Step:
        if sum(map(bool, (self.package, self.source, self.script))) != 1:
            raise ValueError("give exactly one of package (a requirement or a wheel), source and script.")
        return self


class Rehearsal(Table):
    """How `--rehearse` tries the device with no accelerator and no vendor's image."""

    stand_in: Line = ""
    """The device to use as the base: one in `images/stand-ins`, such as `vllm-0.11`, or one of your own."""
    recipe: Line = ""
    """Another device to rehearse instead, when no stand-in can imitate this one's base."""
    card: Line = ""
    """The accelerator's name that the patches see."""
    skip_steps: list[PackagePattern] = []
    """The packages of install steps to skip, because they need the vendor's SDK or index."""
    args: ServeArguments = []
    """More arguments for `vllm serve`, in a rehearsal only."""
    cpu_mode: Variables = {}
    """Variables that make the vendor's own plugin compute on the CPU. It then replaces the portable kernels."""


class Serve(Table):
    """How the image runs the server."""

    portable: bool = False
    """Compute on the CPU with the portable kernels."""
    model: values.ModelName = ""
    """A model to put in the image and serve by default: `ORG/NAME[@REVISION]`, `modelscope://ORG/NAME` or a folder."""
    start_scripts: Annotated[list[values.OwnFile], Adds(lambda path: Path(path).name)] = []
    """Bash scripts that are sourced in order at each start, before the server."""
    args: values.MergedArguments = []
    """Default arguments for `vllm serve`. Arguments given to `docker run` override them."""
    remove_args: list[values.Flag] = []
    """Inherited flags of `args` to remove, as in `["--enforce-eager"]`."""
    extra_flags: Annotated[list[values.Flag], Adds()] = []
    """Flags that your patch or plugin, or the vendor, adds to vLLM. They are not taken for typing mistakes."""
    kv_cache_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the container's memory to use for the KV cache on a CPU, such as `0.25`."""
    platform_class: Line = ""
    """The vLLM platform class that every server process must report in the smoke test. It may be a glob."""
    user: Annotated[str, matching(r"\d+(:\d+)?", 'a numeric user such as "10001:10001"')] = "10001:10001"
    """The numeric user and group that the image runs as."""


class Smoke(Table):
    """Settings of the smoke test."""

    model: Line = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
    """The model to test with, unless `serve.model` is set. The default one always runs too."""
    models: Annotated[list[values.ModelName], Adds()] = []
    """Models of any size to test in every build from their small files, with no weights."""
    run: Line = ""
    """A shell command that tests the live server, such as `pytest tests`. It runs in this file's folder."""
    checks: Annotated[
        list[TeamCheck],
        BeforeValidator(team_checks.from_file, str | list[TeamCheck]),
        AfterValidator(team_checks.with_distinct_names),
        Adds(lambda check: check.name),
    ] = []
    """Your own checks: the tables below, or the path of a file that has them as `[[checks]]`."""
    args: values.MergedArguments = []
    """More arguments for `vllm serve`, in the test only."""
    remove_args: list[values.Flag] = []
    """Inherited flags of `args` to remove."""
    card_model: Line = ""
    """Another model to use when the test runs on an accelerator."""
    forced_imports: list[Annotated[str, matching(r"[\w.]+", "a module's name")]] = []
    """Modules to import when the device is for one kind of processor and the host has another."""
    forced_args: ServeArguments = []
    """More arguments for `vllm serve` in that same case."""
    operators: list[Annotated[str, matching(r"\w+::\w+", 'an operator such as "_C::rms_norm"')]] = []
    """Compiled torch operators that must run in the worker, such as `_C::rms_norm`."""
    logs: list[ImagePath] = []
    """Files and folders in the container to save with the test's log."""
    skip: Annotated[
        list[Literal["entrypoint", "metrics", "structured-output", "tool-calls", "reasoning", "miniature"]],
        Adds(),
    ] = []
    """Checks of features that this image does not offer. The evidence lists them as skipped."""
    needs_card: bool = False
    """This vLLM starts only on its accelerator. On other hosts, the test is skipped and the evidence is `static`."""


class AcceptedChange(Table):
    """Changes that you intend. Each counts only against one old image, so it cannot hide a later regression."""

    name: Annotated[Line, matching(r"\S.*", "the name of a finding")]
    """A finding, as in `metrics/vllm:num_requests_swapped`, or a whole kind, as in `answers`."""
    old: Annotated[
        str, matching(r"[0-9a-f]{12}|\d+\.\d[\w.]*", "an image's id of 12 characters, or a vLLM version")
    ]
    """The old image's id as the comparison prints it, or its vLLM version."""
    reason: Annotated[Line, matching(r".*\S.*", "a reason")]
    """Why the change is intended. It goes into the evidence."""


class Compare(Table):
    """The comparison that a new image must pass before it is released."""

    against: Line = ""
    """`"latest"` for the device's last release, or the name of an image. `""` switches the comparison off."""
    model: values.ModelName = ""
    """The model that both images serve. The default is the one that the smoke test uses."""
    prompts: values.OwnFile = ""
    """Your own requests, in the OpenAI batch format. They replace the built-in prompts."""
    accept: list[AcceptedChange] = []


def _platform(text: str) -> str:
    try:
        return str(parse_platform(text or "nothing"))
    except UsageError:
        raise ValueError(f"must be {' or '.join(map(str, PLATFORMS))}.") from None


class Publish(Table):
    """Rules for publishing the image."""

    redistributable: bool = True
    """Set it to `false` if the base's licence restricts sharing. You then need `--allow-redistribution`."""
    platforms: list[Annotated[str, AfterValidator(_platform)]] = []
    """The platforms that every release must include, as in `["linux/amd64", "linux/arm64"]`."""


class Ci(Table):
    """The CI runners that the device needs. In a label, `{arch}` becomes `amd64` or `arm64`."""

    runner: list[Line] = []
    """The labels of the runner that builds the image."""
    card_runner: list[Line] = []
    """The labels of the runner that has the accelerator."""
    disk: Annotated[str, matching(r"[1-9][0-9]{0,4} ?GB", 'a whole size such as "30 GB"')] = "12 GB"
    """The free disk that a build needs, base included. A GitHub-hosted runner frees it or stops at once."""


class Spec(Table):
    """The keys that come before the first table."""

    format: Literal[1] = 1
    """The version of the file format."""
    extends: Line = ""
    """The parent device, from which this one inherits its settings."""
    include: list[values.OwnFile] = []
    """Shared files to merge in order, after the parent and before this file. Their paths are relative to them."""
    description: Annotated[str, AfterValidator(lambda text: " ".join(text.split()))] = ""
    """One line that `list` shows. It is also the image's OCI description."""
    size_budget: Annotated[str, matching(r"(\d+(\.\d+)? ?[MG]B)?", 'a size such as "2.1 GB"')] = ""
    """The build fails if it adds more than this to its base, unpacked, as in `"2.1 GB"`."""
    reproducible: bool | None = None
    """It has no effect, because every image is reproducible. You can delete it."""
    template: ExistingPath = ""
    """A Jinja file that adds instructions to the Dockerfile."""
    base: Base = Base()
    vllm: Vllm = Vllm()
    kernels: Kernels = Kernels()
    python: Python = Python()
    trim: Trim = Trim()
    system: System = System()
    steps: list[Step] = []
    hardware: Hardware = Hardware()
    rehearsal: Rehearsal = Rehearsal()
    env: values.ImageVariables = {}
    """The image's environment variables. `${NAME}` is expanded, and `$$` is a dollar sign. Secrets are refused."""
    files: dict[values.Target, values.OwnPath] = {}
    """Files and folders to copy into the image, as `"/path/in/image" = "source"`. `""` removes an inherited one."""
    git_ignored: Literal["refuse", "copy", "skip"] = "refuse"
    """What to do with the files that git ignores in a folder of `files`, such as weights or `.env`."""
    not_secret: Annotated[list[Line], Adds()] = []
    """Names of variables, flags or keys that look like a secret's, but whose values may be stored in the image."""
    labels: values.Labels = {}
    """The image's labels, as `"com.example.team" = "search"`."""
    serve: Serve = Serve()
    smoke: Smoke = Smoke()
    compare: Compare = Compare()
    scan: ScanPolicy = ScanPolicy()
    publish: Publish = Publish()
    ci: Ci = Ci()

    @property
    def compiles_kernels(self) -> bool:
        """A wheel or a base brings kernels that are already compiled."""
        has_source = self.vllm.source == "sdist" or self.vllm.has_source_tree
        return bool(self.kernels.instruction_sets) and has_source
