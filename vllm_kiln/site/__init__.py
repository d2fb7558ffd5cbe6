"""Mirrors, proxies and CA bundles. The bootstrap needs them too, so no module here imports a library at its top."""
