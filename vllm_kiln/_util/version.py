"""The tool's version."""

__version__ = "1.0.0"


def with_label(version: str, label: str) -> str:
    """Add to a version's local label, which is the part after `+`."""
    if not label:
        return version
    return f"{version}.{label}" if "+" in version else f"{version}+{label}"
