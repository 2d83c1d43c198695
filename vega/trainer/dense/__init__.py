"""The losses and metrics of segmentation, detection and super-resolution, and their pictures for the report."""
