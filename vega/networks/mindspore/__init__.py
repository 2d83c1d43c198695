"""Networks on MindSpore. Only `limits` and `names` can be imported without it."""
