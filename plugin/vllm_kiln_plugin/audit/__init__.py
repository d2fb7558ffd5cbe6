"""Checks from inside an image that it holds what its device declares. It imports neither torch nor vLLM."""
