"""Mirrors, proxies and CA bundles. Standard library only, because the bootstrap needs them too."""
