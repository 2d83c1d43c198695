"""Networks as descriptions of layers, and the code that measures, builds, prunes and quantizes them."""
