"""Tables, and the Criteo click log."""
