"""Trained networks and estimators behind one interface, `FittedModel`, which export and prediction use."""
