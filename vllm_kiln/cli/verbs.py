"""Each command with its own flags. A function's docstring is the command's line in `--help`."""

from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

from vllm_kiln.cli import flag_values, shared_flags
from vllm_kiln.cli.shared_flags import MODEL, PASSED_ON, flag

Declaration = Callable[[ArgumentParser], None]


def _build(verb: ArgumentParser) -> None:
    """Build an image, audit it, and test it with a real model"""
    shared_flags.add_devices(verb, required=False)
    shared_flags.add_locked(verb)
    flag(verb, "--offline ARCHIVE", "fetch nothing, and build from what `export --inputs` wrote")
    shared_flags.add_engine(verb)
    flag(verb, "--no-cache", "build every layer and run every check again")
    flag(verb, "--no-smoke", "stop after the audit, and run no model")
    flag(verb, "--dry-run", "check the lock and the patches, say what would be built, and change nothing")
    flag(verb, "--from REF", "a hotfix: add only new patches and packages to this release", dest="hotfix_of")
    flag(verb, "--push REPO", "publish each image that passes")
    shared_flags.add_pushing(verb)
    buildx = verb.add_argument_group("buildx", "With any of these, buildx builds the Dockerfile.")
    flag(buildx, "--builder NAME", "a builder, which may be remote")
    flag(buildx, "--cache-from CACHE...", "a cache to read, such as type=registry,ref=REF")
    flag(buildx, "--cache-to CACHE...", "a cache to write, in the same form")
    shared_flags.add_testing(verb)
    shared_flags.add_against(verb)
    shared_flags.add_page(verb)


def _list(verb: ArgumentParser) -> None:
    """Show the devices, and the state of their last builds"""
    flag(verb, "--json", "print a JSON list")


def _init(verb: ArgumentParser) -> None:
    """Create a device file, and a CI pipeline that builds it"""
    flag(verb, "name NAME", "write DIR/NAME/device.toml (default DIR: my-images)")
    flag(verb, "--extends D", "the device to start from (default: cpu)", default="cpu")
    flag(verb, "--ci github|gitlab", "also write a pipeline for this repository")


def _show(verb: ArgumentParser) -> None:
    """Show a device's settings, and the file that set each one"""
    subject = verb.add_mutually_exclusive_group(required=True)
    flag(subject, "--device D", "the device")
    flag(subject, "--schema", "print the device file's JSON schema, for editors")
    flag(verb, "--json", "print JSON")


def _diff(verb: ArgumentParser) -> None:
    """Show what differs between two devices or images"""
    flag(verb, "a A", "a device, an image on the engine, or HOST/PATH:TAG")
    flag(verb, "b B", "the one to compare it with")
    flag(verb, "--platform P", "the one to compare (default: this machine's)")
    flag(verb, "--json", "print JSON")
    shared_flags.add_login(verb)


def _clean(verb: ArgumentParser) -> None:
    """Delete old layers and downloads, or old candidates in a registry"""
    flag(verb, "--repo REPO", "delete old candidates in this repository, and nothing on this machine")
    flag(verb, "--older-than AGE", "with --repo: how long ago a candidate was last tested (default: 30d)")
    flag(verb, "--dry-run", "say what would be removed")
    shared_flags.add_login(verb)


def _render(verb: ArgumentParser) -> None:
    """Write a Dockerfile and its context for plain `docker build`"""
    shared_flags.add_devices(verb)
    shared_flags.add_locked(verb)
    flag(verb, "--out DIR", "write DIR/DEVICE/", type=Path, required=True)
    flag(verb, "--engine buildkit|classic", "buildkit is shorter; any builder takes classic, the default")


def _lock(verb: ArgumentParser) -> None:
    """Write a device's lock, or check that it is up to date"""
    shared_flags.add_devices(verb)
    choice = verb.add_mutually_exclusive_group()
    flag(choice, "--check", "fail if the lock is stale, and write nothing")
    flag(choice, "--upgrade", "take the OS's updates, and the newest packages that fit this vLLM")
    flag(choice, "--upgrade-package P...", "take the newest P that fits; `os` is the OS and its packages")


def _smoke(verb: ArgumentParser) -> None:
    """Audit and test any image that contains vLLM"""
    flag(verb, "--image REF", "the image to test", required=True)
    flag(verb, "--device D", "for an image that vllm-kiln did not build: the device to run it as")
    flag(verb, "--no-weights", "test --model from its small files alone, whatever its size")
    flag(verb, "--attach", "upload the evidence to the image's registry")
    shared_flags.add_signing(verb)
    shared_flags.add_login(verb)
    shared_flags.add_testing(verb)
    shared_flags.add_against(verb)
    shared_flags.add_page(verb)


def _compare(verb: ArgumentParser) -> None:
    """Serve two images, and say whether the new one is worse"""
    verb.epilog = "Arguments after `--` go to `vllm serve` in both images."
    flag(verb, "old OLD", "the image that runs today: a local one, a published one, or a device's last build")
    flag(verb, "new NEW", "the image that is to replace it")
    flag(verb, "--model M", f"{MODEL} (default: the images' own, or the smoke test's)", default="")
    shared_flags.add_prompts(verb)
    flag(
        verb, "--no-weights", "compare only the model's template, tokenizer and parsers, from its small files"
    )
    shared_flags.add_accepting(verb)
    flag(verb, "--device D", "for images that vllm-kiln did not build: the device to run them as")
    flag(verb, "--cards 0,1", "the numbers of the accelerators to compare on", type=flag_values.cards)
    flag(
        verb,
        "--timeout S",
        "the seconds for which each server may run (default: 1800)",
        type=flag_values.seconds,
    )
    flag(verb, "--json", "print JSON")
    shared_flags.add_page(verb)
    shared_flags.add_login(verb)
    verb.set_defaults(vllm_arguments=())


def _serve(verb: ArgumentParser) -> None:
    """Start a server, or print its Compose or Kubernetes file"""
    verb.epilog = PASSED_ON
    flag(verb, "--device D", "the device to serve on", required=True)
    flag(verb, "--model M", f"{MODEL} (default: the image's own)", default="")
    shared_flags.add_running(verb, "build it first with no smoke test, and replace its server on this port")
    flag(verb, "--port N", "the host's port (default: 8000)", type=flag_values.port)
    flag(verb, "--host IP", "the IP address to listen on (default: 127.0.0.1)", type=flag_values.address)
    flag(verb, "--allow-no-key", "let other machines use the server without an API key")
    flag(
        verb,
        "--print docker|podman|compose|k8s",
        "print a command or a file for that program, and start nothing",
        dest="form",
    )
    flag(
        verb, "--timeout S", "the seconds to wait until it is ready (default: 1800)", type=flag_values.seconds
    )
    cluster = verb.add_argument_group("Kubernetes", "These go with `--print k8s`.")
    flag(cluster, "--name NAME", "the name of the objects, or of Compose's service (default: kiln-DEVICE)")
    flag(cluster, "--namespace NAME", "their namespace (default: kubectl's)")
    flag(cluster, "--replicas N", "the number of pods (default: 1)", type=int)
    flag(cluster, "--memory SIZE", "each pod's memory, such as 16Gi (default: by the model)")
    flag(cluster, "--cpus N", "each pod's cores (default: 2)", type=float)
    flag(cluster, "--cache-size SIZE", "the compile caches' volume, such as 20Gi; 0 for none")
    flag(cluster, "--group GID...", "the group that may open the accelerator on the nodes", type=int)
    shared_flags.add_login(verb)
    verb.set_defaults(vllm_arguments=())


def _shell(verb: ArgumentParser) -> None:
    """Open a shell in an image, with the current folder mounted"""
    verb.epilog = "A command after `--` runs in place of the shell. Its exit code becomes that of `shell`."
    flag(verb, "--device D", "the device", required=True)
    shared_flags.add_running(verb, "build it first, with no smoke test")
    flag(verb, "--user USER", "the user in the container, such as root (default: you)")
    verb.set_defaults(command=())


def _doctor(verb: ArgumentParser) -> None:
    """Check the engine, disk, mirrors, accelerator and driver"""
    flag(verb, "--device D", "the device to check for (default: the one that fits)")


def _patches_add(action: ArgumentParser) -> None:
    """Save a pull request, commit or diff as a patch of a device"""
    flag(action, "address URL", "on GitHub, GitLab or Gitee, or of any diff")
    flag(action, "--device D...", "a device of your own", required=True)
    flag(action, "--reverse", "undo that change")
    flag(action, "--update", "replace the diff that was saved from this URL before")
    flag(
        action, "--drop PATH...", "leave out its changes to this file outside the package; * matches any text"
    )
    flag(action, "--target PACKAGE", "the import name of the package to patch (default: by its paths)")
    flag(action, "--base-image REF", "check it against what this image has installed")
    flag(action, "--platform P", "whose lock to use (default: this machine's)")


def _patches_list(action: ArgumentParser) -> None:
    """Show each patch, with its version range and reason"""
    flag(action, "--device D...", "only the patches of these devices")
    flag(action, "--json", "print JSON")


def _patches_check(action: ArgumentParser) -> None:
    """Check whether a device's patches apply to a vLLM release"""
    flag(action, "--device D...", "the device", required=True)
    flag(action, "--platform P", "whose lock to use (default: this machine's)")
    subject = action.add_mutually_exclusive_group()
    flag(subject, "--vllm VERSION", "a release, or `latest` (default: the device's)")
    flag(subject, "--base-image REF", "read what this image has installed")
    flag(action, "--package NAME==VERSION...", "another patched package, such as vllm-ascend==0.23.0")
    flag(action, "--patch ID...", "report only this patch")
    flag(action, "--json", "print JSON")


def _patches_export(action: ArgumentParser) -> None:
    """Write the changes in your vLLM tree as a patch"""
    flag(action, "--device D...", "the device", required=True)
    flag(action, "--vllm-source PATH", "the tree (default: the device's)", type=Path)
    flag(action, "--out DIR", "where to write (default: patches/ beside the device file)", type=Path)
    flag(action, "--check", "fail if the diffs are stale, and write nothing")


def _upgrade(verb: ArgumentParser) -> None:
    """Move a device to another vLLM release, if its tests pass"""
    flag(verb, "--device D...", "the device", required=True)
    flag(verb, "--vllm VERSION", "a release, `latest`, `nightly` or a commit (default: latest)")
    flag(verb, "--dry-run", "report on the patches, flags and packages; build and write nothing")
    flag(verb, "--drop-upstream-patches", "take the patches that the new release has out of the device")
    flag(verb, "--json", "print JSON in place of Markdown")
    flag(verb, "--platform P", "the one to build and test (default: this machine's)")
    shared_flags.add_engine(verb)
    flag(verb, "--no-smoke", "accept the new release after the audit, and run no model")
    shared_flags.add_testing(verb)
    shared_flags.add_against(verb)


def _publish(verb: ArgumentParser) -> None:
    """Push a device's last build with its test results"""
    flag(verb, "--device D...", "a name, glob or `all`", required=True)
    flag(verb, "--repo REPO", "the repository, as HOST/PATH", required=True)
    flag(verb, "--platform P", "its last build for this platform (default: its newest build)")
    flag(
        verb, "--report FILE", "publish the images in this report, and add digests and tags to it", type=Path
    )
    shared_flags.add_pushing(verb)
    shared_flags.add_waiver(verb)
    shared_flags.add_accepting(verb)


def _promote(verb: ArgumentParser) -> None:
    """Release a tested candidate, or roll back to an earlier release"""
    flag(verb, "references REPO@DIGEST", "one for each platform; a tag works too", nargs="+")
    for declare in (
        shared_flags.add_report,
        shared_flags.add_waiver,
        shared_flags.add_accepting,
        shared_flags.add_releasing,
        shared_flags.add_signing,
        shared_flags.add_trust,
        shared_flags.add_login,
    ):
        declare(verb)


def _verify(verb: ArgumentParser) -> None:
    """Check a published image or an exported archive"""
    flag(verb, "reference REF|FILE", "REPO:TAG, REPO@DIGEST or an archive")
    flag(verb, "--require static|cpu|device", "fail below this evidence level")
    shared_flags.add_report(verb)
    shared_flags.add_page(verb)
    shared_flags.add_trust(verb)
    shared_flags.add_login(verb)


def _releases(verb: ArgumentParser) -> None:
    """List the releases and candidates in a repository"""
    flag(verb, "repo REPO", "the repository, as HOST/PATH")
    flag(verb, "--device D", "only those of this device, or of this glob")
    flag(verb, "--json", "print JSON")
    shared_flags.add_login(verb)


def _scan(verb: ArgumentParser) -> None:
    """Scan an image for vulnerabilities with Grype"""
    flag(verb, "--device D", "scan its last build, or judge --image by its policy")
    flag(verb, "--image REF", "an image on the engine, or a published one")
    for declare in (
        shared_flags.add_report,
        shared_flags.add_sarif,
        shared_flags.add_trust,
        shared_flags.add_login,
    ):
        declare(verb)


def _export(verb: ArgumentParser) -> None:
    """Write one archive for a machine with no network"""
    source = verb.add_mutually_exclusive_group(required=True)
    flag(source, "--device D", "export its last build")
    flag(source, "--image REF", "export this published image, with its attached evidence")
    flag(verb, "--out FILE", "a .tar or .tar.gz", type=Path, required=True)
    flag(
        verb,
        "--platform P",
        "the offline machine's (default: the newest build's; with --inputs, this machine's)",
    )
    flag(verb, "--accept-evidence static|cpu", "export at this lower level; the evidence records it")
    shared_flags.add_waiver(verb)
    shared_flags.add_redistribution(verb)
    shared_flags.add_sarif(verb)
    shared_flags.add_login(verb)
    inputs = verb.add_argument_group("an archive of inputs", "`build --offline` builds and tests from it.")
    flag(inputs, "--inputs", "write all that a rebuild of --device needs, in place of its image")
    flag(inputs, "--base-image REF", "the vendor's image, or its `docker save` file")
    flag(inputs, "--model M", "another model for the smoke test")


def _matrix(verb: ArgumentParser) -> None:
    """Print what CI must build, and on which runners"""
    flag(verb, "--device D...", "only these (default: all)")
    flag(verb, "--repo REPO", "only devices whose inputs differ from their last release there")
    flag(verb, "--since GITREF", "only devices whose inputs differ from that commit's")
    flag(verb, "--format github|gitlab", "the CI service (default: github)", default="github")
    shared_flags.add_login(verb)


def _patches(verb: ArgumentParser) -> None:
    """Add, list, check or export patches"""


BY_TASK: dict[str, dict[str, Declaration]] = {
    "Describe an image": {
        "init": _init,
        "list": _list,
        "show": _show,
        "lock": _lock,
        "patches": _patches,
        "upgrade": _upgrade,
    },
    "Build and test": {"build": _build, "smoke": _smoke, "compare": _compare, "diff": _diff, "scan": _scan},
    "Release": {"publish": _publish, "promote": _promote, "verify": _verify, "releases": _releases},
    "Run": {"serve": _serve, "shell": _shell},
    "Use other systems": {"render": _render, "export": _export, "matrix": _matrix},
    "Look after the machine": {"doctor": _doctor, "clean": _clean},
}
PATCH_ACTIONS: dict[str, Declaration] = {
    "add": _patches_add,
    "list": _patches_list,
    "check": _patches_check,
    "export": _patches_export,
}
