"""Images as values: layers, configurations, manifests and archives. It knows no device and no engine."""
