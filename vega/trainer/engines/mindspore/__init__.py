"""The MindSpore engine. Only `plan` can be imported without MindSpore."""
