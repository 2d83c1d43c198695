"""The model-based searcher: a Gaussian process over an embedding of the space."""
