"""`Plan`: an image's layers as data, and the Dockerfile that is printed from them."""
