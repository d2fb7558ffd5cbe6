"""The network that a build's containers get."""

from vllm_kiln.site.settings import NO_PROXY_VARIABLES, PROXY_VARIABLES
from vllm_kiln.site.site import Site

MIRRORS_REMEDY = "Check `proxy`, mirrors.system and mirrors.dnf in kiln.toml (docs/reference/settings.md)."


def network_settings(site: Site) -> tuple[str, dict[str, str]]:
    """The network's name, and the proxy variables. Neither reaches the image."""
    names = filter(site.environment.get, (*PROXY_VARIABLES, *NO_PROXY_VARIABLES))
    return site.settings.build_network, {name: site.environment[name] for name in names}


def no_route_remedy(network: str) -> str:
    if network == "host":
        return f"It ran on the host's network, so build_network cannot help.\n{MIRRORS_REMEDY}"
    return (
        'If containers have no route out on this host, set build_network = "host" in kiln.toml. '
        f"The build can then reach all that this host can, its local services too.\n{MIRRORS_REMEDY}"
    )
