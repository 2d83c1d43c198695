"""The Ascend device that a launcher or a platform has given to this process."""

import os


def given_ascend_device() -> str | None:
    """Return its number as written. MindSpore's launchers set DEVICE_ID, and ModelArts sets ASCEND_DEVICE_ID."""
    return os.environ.get("DEVICE_ID", "").strip() or os.environ.get("ASCEND_DEVICE_ID", "").strip() or None
