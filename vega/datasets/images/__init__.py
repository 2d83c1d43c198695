"""Listing, decoding and caching the images of a dataset that has a folder for each class."""
