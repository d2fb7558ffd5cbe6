"""Downloads. They happen on the host, so mirrors and passwords never reach the engine."""
