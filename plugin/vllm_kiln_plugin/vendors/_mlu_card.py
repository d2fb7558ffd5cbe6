"""Which MLU this process runs on, and what the vendor's package must be told. Nothing is read at import."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys

from vllm_kiln_plugin.runtime import recheck

SIMULATED_CARD = "KILN_SIMULATED_CARD"
_VENDOR_SETTINGS = "vllm_mlu._mlu_utils"
# The vendor's package takes exactly these spellings for "on", and anything else for "off".
_ON = ("1", "true", "True", "TRUE")
_OFF = ("0", "false", "False", "FALSE")


def card_name() -> str:
    if simulated := os.environ.get(SIMULATED_CARD):
        return simulated
    try:
        importlib.import_module("torch_mlu")
        return str(importlib.import_module("torch").mlu.get_device_name(0))
    except Exception as error:
        raise RuntimeError(
            f"Cannot read the name of the MLU card: {error}. "
            "Give the container /dev/cambricon_ctl and a /dev/cambricon_devN, and check the driver with cnmon."
        ) from error


def is_3xx() -> bool:
    return re.search(r"MLU[ -]?3\d\d(?!\d)", card_name(), re.IGNORECASE) is not None


def is_paged() -> bool:
    switch = os.environ.get("USE_PAGED")
    if switch is None:
        return not is_3xx()
    if switch not in _ON + _OFF:
        raise ValueError(f"USE_PAGED={switch!r} is neither on nor off. Set it to 1 or 0, or unset it.")
    return switch in _ON


def _load_vendor() -> None:
    """Importing the vendor's package needs a real card, and may patch vLLM on top of us."""
    if os.environ.get(SIMULATED_CARD) or _VENDOR_SETTINGS in sys.modules:
        return
    if "vllm_mlu" in sys.modules or importlib.util.find_spec("vllm_mlu"):
        try:
            importlib.import_module(_VENDOR_SETTINGS)
        except ModuleNotFoundError as error:
            if error.name != _VENDOR_SETTINGS:
                raise
        recheck()


def tell_vendor(paged: bool, block_size: int) -> None:
    _load_vendor()
    settings = sys.modules.get(_VENDOR_SETTINGS)
    if getattr(settings, "USE_PAGED", paged) != paged:
        # The vendor takes any "3" in the name for a 3xx card. Its modules have copies, and workers decide anew.
        os.environ["USE_PAGED"] = str(int(paged))
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "vllm_mlu" and "USE_PAGED" in vars(module):
                vars(module)["USE_PAGED"] = paged
    if info := getattr(settings, "BlockSizeInfo", None):
        info.set_block_size(block_size)
