"""The `general.task` section: what a task is called and where it is kept."""

import re
from dataclasses import dataclass
from typing import ClassVar

from vega.config.dialect import Treatment, vega_keys
from vega.config.duration import parse_duration
from vega.errors import InputError, SettingError

_SAFE_NAME = re.compile(r"[^\W][\w .+=,@-]*")
_LONGEST_NAME_BYTES = 120


def unsafe_name_reason(name: str) -> str | None:
    """Say why a task id or step name cannot name a folder, if it cannot."""
    if not _SAFE_NAME.fullmatch(name):
        return f"{name!r} names a folder, so it must start with a letter or digit and hold only those and ' _.+=,@-'"
    return f"a name may have {_LONGEST_NAME_BYTES} bytes" if len(name.encode()) > _LONGEST_NAME_BYTES else None


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    task_id: str | None = None
    local_base_path: str = "tasks"
    backup_base_path: str | None = None
    backup_interval: str = "5m"
    download_path: str | None = None  # else the user's cache

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(
        no_effect="best_model_subpath result_subpath use_dloop output_subpath log_subpath worker_subpath",
    )

    def __post_init__(self) -> None:
        if not self.local_base_path:
            raise SettingError("local_base_path", "is empty; name the folder for tasks")
        if self.task_id is not None and (reason := unsafe_name_reason(self.task_id)):
            raise SettingError("task_id", reason)
        if self.backup_base_path == "":
            raise SettingError("backup_base_path", "is empty; name a folder or a URL, or leave it out")
        for key in ("local_base_path", "download_path"):
            if "://" in (getattr(self, key) or ""):
                raise SettingError(key, "is a folder on this machine; for a URL there is general.task.backup_base_path")
        try:
            parse_duration(self.backup_interval)
        except InputError as error:
            raise SettingError("backup_interval", str(error)) from error

    @property
    def backup_seconds(self) -> float:
        return parse_duration(self.backup_interval)
