"""Checks from inside an image that it contains what its device declares. It imports neither torch nor vLLM."""
