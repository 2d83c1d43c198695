"""Telling a local disk from shared storage."""

from pathlib import Path

import psutil

_LOCAL = frozenset("apfs bcachefs btrfs ext2 ext3 ext4 f2fs hfs overlay ramfs tmpfs xfs zfs".split())  # noqa: SIM905


def is_local(path: Path) -> bool:
    """Tell whether a path is known to be on this host's own disk. Anything unknown counts as shared."""
    resolved = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if resolved.is_relative_to(mount.mountpoint)]
    # Reversed, since the last of several mounts on one point is the one in force.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in _LOCAL
