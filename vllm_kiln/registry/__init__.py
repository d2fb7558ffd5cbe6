"""Speak to an OCI registry. Layers never pass through here: the engine moves those."""
