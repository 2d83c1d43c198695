"""Using a trained model: finding and loading it, exporting it, and predicting with it."""
