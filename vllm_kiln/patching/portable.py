"""Say from a vLLM release's text whether the portable kernels can serve it."""

from pathlib import Path

from vllm_kiln._util.plugin import call_plugin
from vllm_kiln._util.tables import Record
from vllm_kiln.errors import BuildError


class PortableFit(Record):
    adapter: str
    """The one that fits, or else the nearest."""
    moved: list[str]
    """With any of these, portable mode refuses to start."""
    doubts: list[str]
    """Calls of operators that the plugin lacks. They fail only if a request reaches them."""

    def error(self, version: str) -> BuildError | None:
        if not self.moved:
            return None
        return BuildError(
            f"The portable kernels cannot serve vLLM {version}. It differs from what the nearest adapter, "
            f"{self.adapter}, relies on:" + "".join(f"\n  {detail}" for detail in self.moved),
            "Choose another vllm.version, or a newer vllm-kiln (docs/guides/upgrade.md).",
        )


def portable_fit(vllm: Path) -> PortableFit | None:
    """None for a package with no platforms at all, which gives the comparison nothing to start from."""
    if not (vllm / "platforms").is_dir():
        return None
    return PortableFit.model_validate(call_plugin("patch_report", ["portable", str(vllm)])["fit"])
