"""The kinds of problem that a model can solve, such as classification, and the one place that chooses among them."""
