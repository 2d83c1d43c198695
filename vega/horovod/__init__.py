"""Training on Horovod: building it, launching its ranks, and the program that each rank runs."""
