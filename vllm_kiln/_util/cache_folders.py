"""Every folder of the cache: which package owns it, and what `clean` does with it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Folder:
    owner: str
    """Only this package reads and writes it. Empty for the few that any package may use."""
    contents: str
    clean: Literal["keeps", "empties", "keeps locked files", "asks the owner"] = "keeps"
    """With `keeps locked files`, each entry is named by a SHA-256 or a commit that an image's lock may have."""


FOLDERS = {
    "guards": Folder("", "The lock files by which commands wait for each other"),
    "scratch": Folder("", "Temporary files, which their command removes"),
    "logs": Folder("_util", "The output of steps and tests"),
    "leftovers": Folder("_util", "Notes of what a killed command left behind"),
    "certificates": Folder("site", "The public CAs joined with the site's"),
    "layer-store": Folder("oci", "Layers, and the steps that made them", "asks the owner"),
    "downloads": Folder("downloads", "Packages, by their hashes", "keeps locked files"),
    "named": Folder("downloads", "Links to those, under their file names", "keeps locked files"),
    "vllm-sources": Folder("downloads", "Trees from git", "keeps locked files"),
    "metadata": Folder("downloads", "What wheels require", "empties"),
    "models": Folder("downloads", "Where each model is, and its files' hashes"),
    "small-files": Folder("downloads", "Models without their weights", "empties"),
    "engine-images": Folder("engine", "Which layers each engine has", "asks the owner"),
    "layouts": Folder("engine", "Base images, for a remote builder", "empties"),
    "host-programs": Folder("engine", "mmdebstrap, where the host lacks it"),
    "locks": Folder("locking", "Locks that cannot be written beside their device"),
    "conda-repodata": Folder("locking", "The conda channel's index", "empties"),
    "source-metadata": Folder("locking", "What source packages require", "empties"),
    "commit-wheels": Folder("locking", "The hash of each commit's wheel", "empties"),
    "programs": Folder("building", "Installers, unpacked from their packages"),
    "probes": Folder("building", "What each base image has"),
    "manifests": Folder("building", "Each image's account of itself"),
    "last-steps": Folder("building", "The inputs of each device's last build"),
    "tree-edits": Folder("building", "The builds that edits to a vLLM tree can go on top of", "empties"),
    "builds": Folder("proving", "Each device's last build"),
    "rehearsals": Folder("proving", "Each device's last rehearsal"),
    "building": Folder("proving", "Marks of the builds that still run"),
    "origins": Folder("proving", "The build that gave each image"),
    "evidence": Folder("proving", "Passed tests and audits, for reuse"),
    "injections": Folder("proving", "The plugin, for images that lack it", "empties"),
    "miniatures": Folder("proving", "Small seeded models of real architectures", "empties"),
    "syft": Folder("scanning", "What Syft found in each image"),
    "patches-fit": Folder("patching", "The inputs whose patches were checked"),
    "releases-1": Folder("patching", "Unpacked releases that patches are checked against", "empties"),
    "matplotlib": Folder("pages", "Its list of fonts", "empties"),
    "offline": Folder("commands", "Unpacked archives of inputs", "empties"),
    "rendered": Folder("commands", "The Dockerfile of a device whose base is missing"),
}
