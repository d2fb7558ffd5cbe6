"""Lists and checks patches, and makes them from pull requests and trees. The plugin judges them."""
