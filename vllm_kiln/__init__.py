"""Build, prove and publish vLLM serving images."""

__version__ = "0.1.0"
