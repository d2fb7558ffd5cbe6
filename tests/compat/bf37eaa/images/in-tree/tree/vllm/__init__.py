"""Stands for a tracked vLLM tree."""
