"""Share a model's files among layers that registries take."""

from collections.abc import Sequence

from vllm_kiln.locking.lock_file import ModelFile
from vllm_kiln.planning.steps import Files
from vllm_kiln.planning.team_files import MODEL_FOLDER

LAYER_LIMIT = 10_000_000_000
"""GitHub's registry takes no larger layer."""
_USUAL_LAYER = 5_000_000_000
# The rest of the image needs some of the 125 layers that it may have.
_MOST_MODEL_LAYERS = 50


def model_steps(files: Sequence[ModelFile]) -> list[Files]:
    groups = enumerate(model_groups(files), 1)
    return [Files(f"model-{number}", MODEL_FOLDER, group) for number, group in groups]


def model_groups(files: Sequence[ModelFile]) -> list[list[ModelFile]]:
    """A file cannot be split, so one above the limit is alone in its layer."""
    large_files = sum(file.size > _USUAL_LAYER / 4 for file in files)
    most_bytes = LAYER_LIMIT * 0.99 if large_files > _MOST_MODEL_LAYERS else _USUAL_LAYER
    groups: list[list[ModelFile]] = []
    for file in files:
        if groups and sum(other.size for other in groups[-1]) + file.size <= most_bytes:
            groups[-1].append(file)
        else:
            groups.append([file])
    return groups
