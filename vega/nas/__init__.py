"""Neural architecture search: spaces of networks, their algorithms, and the trainers that share weights."""
