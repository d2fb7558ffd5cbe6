"""Choose the model that both images serve, and find out whether this host can serve it."""

from dataclasses import dataclass

from vllm_kiln._util.user_files import user_path
from vllm_kiln.comparing.contenders import Contender
from vllm_kiln.downloads.models import fetch_model, fetch_small_files, weight_bytes
from vllm_kiln.engine.client import Engine
from vllm_kiln.errors import UsageError
from vllm_kiln.proving.setup import SmokeSetup
from vllm_kiln.site.site import Site


@dataclass(frozen=True)
class Setups:
    old: SmokeSetup
    new: SmokeSetup
    why_not_served: str = ""


def choose_setups(engine: Engine, old: Contender, new: Contender, model: str, *, no_weights: bool) -> Setups:
    """With no `model`, an image that has one inside serves that, as it does in production."""
    site = engine.site
    obstacle = "--no-weights was given." if no_weights else _obstacle_of_the_host(old, new)
    old_setup = old.setup_in_image(engine, model)
    new_setup = new.setup_in_image(engine, model)
    if old_setup and new_setup:
        return Setups(old_setup, new_setup, obstacle)
    name = _name_to_fetch(old, new, model)
    obstacle = obstacle or _obstacle_of_the_model(name, new, site)
    fetched = fetch_small_files(name, site) if obstacle else fetch_model(name, site)
    return Setups(old_setup or old.setup_with(fetched), new_setup or new.setup_with(fetched), obstacle)


def _obstacle_of_the_host(*contenders: Contender) -> str:
    placements = [contender.placement for contender in contenders]
    return next((placement.limited_by for placement in placements if placement.level == "static"), "")


def _name_to_fetch(old: Contender, new: Contender, given: str) -> str:
    own = new.manifest.model or old.manifest.model
    if own is None or given not in ("", own.name, own.folder):
        return given or new.smoke_model
    if "/" not in own.name:
        raise UsageError(
            f"Only one of the two images has the model {own.name} inside, and it came from a folder.",
            "Give that folder with --model, or set compare.model.",
        )
    return own.name if own.name.startswith("modelscope://") else f"{own.name}@{own.revision}"


def _obstacle_of_the_model(name: str, new: Contender, site: Site) -> str:
    """Weights that cannot fit are not worth their download."""
    if name == new.smoke_model or new.placement.wiring.cards:
        return ""
    size = weight_bytes(name, site)
    free = new.machine.free_memory()
    if size is None and user_path(name).is_dir():
        return f"The folder {user_path(name).name} has no weights."
    if size and free and size > free:
        return f"The weights have {size / 1e9:.0f} GB, and this host has {free / 1e9:.0f} GB of free memory."
    return ""
