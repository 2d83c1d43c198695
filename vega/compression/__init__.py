"""Makes a trained network smaller, by pruning its channels or by quantizing it."""
