"""Starting one process for each Ascend device, as a rank table lists them."""
