"""Running one trial: a user's function, or the training loop on an engine."""
