"""From a catalog to files: `plan` decides what they hold, without reading a tensor, and `write` writes them."""
