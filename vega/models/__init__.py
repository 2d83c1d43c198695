"""Trained models of every kind behind one interface, which is all that exports and predictions know of them."""
