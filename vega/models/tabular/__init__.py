"""The built-in estimators for tables and their text: boosted trees, networks, a linear model and a transformer."""
