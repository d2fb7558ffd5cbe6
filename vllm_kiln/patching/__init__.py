"""Lists patches, checks them against releases, and exports a tree as a diff. The plugin judges them."""
