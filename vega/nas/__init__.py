"""Architecture search and compression: spaces, algorithms, and the trainers that share weights."""
