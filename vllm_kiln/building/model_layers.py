"""Write a layer of a model's files."""

from pathlib import Path, PurePosixPath

from vllm_kiln.oci.store import LayerStore, StepResult
from vllm_kiln.planning.context import Content, EmptyFolder, HashedFile, entries_of, under
from vllm_kiln.planning.steps import Files


def model_files(step: Files, folder: Path) -> dict[str, Content]:
    return {file.name: HashedFile(folder / file.name, file.sha256, file.size) for file in step.files}


def write_model_layer(step: Files, folder: Path, store: LayerStore) -> StepResult:
    contents = under(step.folder.removeprefix("/"), model_files(step, folder))
    folders = {str(parent) for name in contents for parent in PurePosixPath(name).parents[:-1]}
    contents.update(dict.fromkeys(folders, EmptyFolder()))
    return StepResult(layers=[store.add(entries_of(contents), step.name)])
