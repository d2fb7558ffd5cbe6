"""From a device to its Dockerfile and build context."""
