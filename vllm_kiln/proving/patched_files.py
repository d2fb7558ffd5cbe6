"""Find the patched files that the server never ran. The test says nothing about their patches."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from vllm_kiln._util.tables import Record
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import read_image_file
from vllm_kiln.errors import first_few
from vllm_kiln.evidence.records import Check, failed, passed, skipped
from vllm_kiln.oci.store import LayerStore
from vllm_kiln.proving.layer_changes import stored_record
from vllm_kiln.proving.verdicts import ProcessReport, ServedModel

CHECK = "patched-files"
_RECORD_FILE = "/opt/kiln/source-patches.json"
REMEDY = (
    "Patch the file that serves this model. If the patch is for another model, name that one in smoke.model. "
    'Where vLLM has both, serve.args = ["--model-impl", "vllm"] or "transformers" chooses the file.'
)
_MOST_LISTED = 10


class _SourcePatch(Record):
    id: str
    status: str
    folder: str
    files: dict[str, str | None]
    """A path starts with the package's name. A file that the patch deleted has no digest."""


@dataclass(frozen=True)
class PatchedFile:
    patch: str
    path: str
    path_in_image: str

    @property
    def module(self) -> str:
        return self.path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


class PatchRecord(Record):
    """An image's record of its source patches."""

    patches: list[_SourcePatch] = []

    @property
    def out_of_range(self) -> list[str]:
        return [patch.id for patch in self.patches if patch.status == "out-of-range"]

    @property
    def python_files(self) -> list[PatchedFile]:
        files = []
        for patch in self.patches:
            for path, digest in patch.files.items():
                if patch.status == "applied" and digest and path.endswith(".py"):
                    in_package = path.partition("/")[2]
                    files.append(PatchedFile(patch.id, path, f"{patch.folder}/{in_package}"))
        return files


def read_build_record(engine: Engine, image: Image, path: str) -> bytes | None:
    """A file directly in /opt/kiln. Only if the store lacks its layer is a container made to read it."""
    stored = stored_record(LayerStore(engine.site.cache), image.layers, path)
    return stored or read_image_file(engine, image.id, path)


def read_patch_record(engine: Engine, image: Image) -> PatchRecord:
    try:
        return PatchRecord.model_validate_json(read_build_record(engine, image, _RECORD_FILE) or b"{}")
    except ValidationError:
        return PatchRecord()  # The audit fails an image whose record is damaged, and says why.


def not_imported(files: Sequence[PatchedFile], processes: Sequence[ProcessReport]) -> list[str]:
    if all(process.imported is None for process in processes):
        return []
    imported = {module for process in processes for module in process.imported or ()}
    return sorted({file.path for file in files if file.module not in imported})


def judge_patched_files(
    files: Sequence[PatchedFile], processes: Sequence[ProcessReport], read: Callable[[str], bytes | None]
) -> Check:
    if not files:
        return skipped(CHECK, "no source patch changed a Python file")
    if all(process.imported is None for process in processes):
        return skipped(CHECK, "the image's plugin does not report what it imports")
    for model in (process.model for process in processes if process.model):
        for file in files:
            architecture = _bypassed_architecture(file, model, read)
            if architecture:
                return failed(
                    CHECK,
                    f"{file.patch} changes {architecture} in {file.path}, but vLLM serves that architecture "
                    f"with {model.served_by}, so the patch has no effect on it",
                )
    unused = not_imported(files, processes)
    if unused:
        return skipped(CHECK, f"no server process imported {first_few(unused, _MOST_LISTED)}")
    return passed(CHECK, "the server imported every patched Python file")


def _bypassed_architecture(file: PatchedFile, model: ServedModel, read: Callable[[str], bytes | None]) -> str:
    if file.module in model.modules:
        return ""
    source = (read(file.path_in_image) or b"").decode(errors="replace")
    defined = re.findall(r"^class (\w+)", source, re.MULTILINE)
    return next((name for name in model.architectures if name in defined), "")
