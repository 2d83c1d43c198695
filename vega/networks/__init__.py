"""Networks as layer descriptions, and the walkers that count and build them."""
