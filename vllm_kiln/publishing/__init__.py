"""From a proved image to a candidate, a release or an archive, and back again."""
