"""Put the edited Python files of a vLLM tree on top of an earlier build, to try them without installing vLLM again.

Such an image depends on which build came before it. So it gets no evidence, and is never a device's last build.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from vllm_kiln._util.files import write_atomically
from vllm_kiln._util.tables import Record
from vllm_kiln.building.builder import build_image
from vllm_kiln.devices.values import patch_files
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.planning.context import identity
from vllm_kiln.planning.input_digests import VLLM_TREE
from vllm_kiln.planning.input_hash import current_input_hash
from vllm_kiln.planning.plan import Plan
from vllm_kiln.planning.plugin_files import scripts
from vllm_kiln.planning.settings import Settings
from vllm_kiln.planning.steps import Command

_TREE = "source/tree/"


class _Earlier(Record):
    image: str
    id: str
    files: dict[str, str]


@dataclass(frozen=True)
class TreeEdits:
    engine: Engine
    plan: Plan

    def remember(self, image: Image) -> None:
        """The plan's own image, to which later edits are added."""
        if self._editable:
            earlier = _Earlier(image=image.reference, id=image.id, files=self._editable)
            write_atomically(self._record, earlier.model_dump_json())

    def image(self) -> Image | None:
        """None unless an earlier build differs from the plan in nothing but the text of those files."""
        earlier = self._earlier()
        root = self.engine.find(earlier.image) if earlier else None
        if earlier is None or root is None or root.id != earlier.id:
            return None
        edited = [name for name, digest in self._editable.items() if earlier.files.get(name) != digest]
        if not edited:
            return None
        files = {name: self.plan.inputs.vllm_source[name] for name in edited}
        step = Command(
            "edits",
            ["python", "-B", "/inputs/install_tree.py", "--only-these"],
            {**scripts("install_tree.py"), **files},
            watched=("package:vllm", "{site}/vllm-*.dist-info"),
        )
        as_before = Settings(user=self.plan.device.spec.serve.user)
        on_top = replace(
            self.plan,
            first_settings=Settings(user="root"),
            steps=[step],
            last_settings=as_before,
            is_hotfix=True,
        )
        return build_image(self.engine, on_top, root).image

    @cached_property
    def _editable(self) -> dict[str, str]:
        """The hash of each module of the tree that no patch names. A patch would have to be applied to it again."""
        inputs = self.plan.inputs
        if inputs.device.spec.steps or inputs.blocks or not inputs.vllm_source:  # Those may edit any file.
            return {}
        diffs = [file.read_bytes() for entry in inputs.device.source_patches for file in patch_files(entry)]
        patches = "".join(text.decode(json.detect_encoding(text), "replace") for text in diffs)
        files = {}
        for name, content in inputs.vllm_source.items():
            is_module = name.startswith(f"{_TREE}vllm/") and name.endswith(".py")
            if is_module and name.removeprefix(f"{_TREE}vllm/") not in patches:
                files[name] = identity(content)
        return files

    @property
    def _record(self) -> Path:
        """It is named by all the other inputs of the build."""
        inputs = self.plan.inputs
        blanked = {**inputs.vllm_source, **dict.fromkeys(self._editable, b"")}
        document = {**inputs.document, "input_digests": {**inputs.document["input_digests"], VLLM_TREE: ""}}
        others = replace(inputs, vllm_source=blanked, document=document)
        site = self.engine.site
        return site.cache.folder("tree-edits") / current_input_hash(others, site)

    def _earlier(self) -> _Earlier | None:
        with suppress(OSError, ValidationError):
            return _Earlier.model_validate_json(self._record.read_bytes()) if self._editable else None
        return None
