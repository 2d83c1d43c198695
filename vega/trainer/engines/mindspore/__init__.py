"""The MindSpore engine. Only `plan` and `settings` can be imported without MindSpore."""
