"""A copy of a task folder elsewhere, from which the task can be resumed whenever an upload is cut off.

Each file has two places: its own name, and that name under `.spare/`. New content goes to the one that the manifest
does not name, and writing the manifest then switches all files at once.
"""

from vega.errors import RunFailed


class UploadFailed(RunFailed):
    """The work is done and is on this machine, but its backup is not whole."""
