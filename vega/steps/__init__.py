"""The steps of a pipeline. Each has a check, made before the first step starts, and a `do` that runs it."""
