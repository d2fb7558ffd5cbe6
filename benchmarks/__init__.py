"""Measurements. Nothing here passes or fails on time."""
