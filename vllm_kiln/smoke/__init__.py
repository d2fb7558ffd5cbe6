"""The smoke test: serve from an image, and judge its answers."""
