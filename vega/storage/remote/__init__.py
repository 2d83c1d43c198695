"""Remote files, in object storage or any other file system of fsspec, and this node's cached copies of them."""
