"""Serve a model from an image, or write down how."""
