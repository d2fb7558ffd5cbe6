"""vLLM picks its CPU kernels by the processor alone. Make it pick the best of those that the image contains."""

from pathlib import Path
from typing import Any

from vllm_kiln_plugin.runtime import Changes, PatchSet

patch = PatchSet(
    reason="On a CPU with more instruction sets than were compiled, vLLM loads no kernels and only warns",
    remove_when="vLLM falls back to the next library by itself",
    upstream="https://github.com/vllm-project/vllm/blob/v0.32.0/vllm/platforms/cpu.py",
    versions={"vllm": ">=0.18"},
    processes=["worker"],
)

# Best first: the instruction set, its library, and the questions by which vLLM chooses it and its code paths.
_LEVELS = (
    ("amx", "_C", ("_is_avx512_bf16_supported", "_is_amx_tile_supported")),
    ("avx512", "_C_AVX512", ("_is_avx512_supported",)),
    ("avx2", "_C_AVX2", ("_is_avx2_supported",)),
)


@patch.on_import("vllm.platforms.cpu", needs=["vllm.platforms.cpu:CpuPlatform.import_kernels(cls)"])
def hide_sets_without_kernels(platforms: Any, changes: Changes) -> None:
    cpu = platforms.torch.cpu
    folder = Path(platforms.__file__).parent.parent
    compiled = [name for name, library, _ in _LEVELS if any(folder.glob(f"{library}.*so"))]
    offered = [name for name, _, questions in _LEVELS if getattr(cpu, questions[0])()]
    if not set(compiled) & set(offered):
        raise RuntimeError(
            f"this image has kernels for {', '.join(compiled) or 'nothing'}, but this CPU offers "
            f"{', '.join(offered) or 'none of them'}. Add one to kernels.instruction_sets, or use the cpu image"
        )
    for name, _, questions in _LEVELS:
        if name not in offered:
            continue
        if name in compiled:
            return
        for question in questions:
            changes.set(cpu, question, lambda: False)
