"""Running trials: the loop that hands out jobs, the executors that run them, and the workers' start-up snapshot."""
