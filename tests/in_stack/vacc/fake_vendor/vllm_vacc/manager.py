import importlib
from typing import ClassVar

from . import step


class VllmPatchManager:
    patched = False
    replacements: ClassVar = {}

    @classmethod
    def apply_patches(cls):
        step("apply_patches")
        for (module, name), replacement in cls.replacements.items():
            setattr(importlib.import_module(module), name, replacement)
        cls.patched = True
