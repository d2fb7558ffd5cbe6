"""One archive with all that a rebuild needs, for a site with no network."""
