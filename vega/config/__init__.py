"""Reading and merging files while keeping line numbers, and matching a section to a signature."""
