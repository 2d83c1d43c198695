"""One trial on several processes: the ranks, what launches them, and the executor that supervises them."""
