"""Scripts that run inside a build or a container. They import nothing from the tool."""
