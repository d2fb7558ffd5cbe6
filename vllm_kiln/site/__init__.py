"""Mirrors, proxies and CA bundles. The bootstrap needs them too, so only `conda_settings` may use a library."""
