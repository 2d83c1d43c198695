"""The step that searches: how it is checked, set up and run."""
