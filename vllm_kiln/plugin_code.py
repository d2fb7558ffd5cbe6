"""The plugin's modules that the tool runs too, so that the host and the container judge a start alike."""

import sys

from vllm_kiln import paths

# To the tool the plugin is data, and not an installed package.
sys.path.append(str(paths.PLUGIN))

from vllm_kiln_plugin import model_check, serve_flags

__all__ = ["model_check", "serve_flags"]
