"""Distributed training of one trial: the ranks, their launchers, and the executor that supervises them."""
