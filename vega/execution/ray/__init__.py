"""Running jobs on a Ray cluster, whose nodes need share no folder."""
