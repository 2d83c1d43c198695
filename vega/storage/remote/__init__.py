"""Files elsewhere: object storage and whatever else fsspec reaches, and this node's copies of them."""
