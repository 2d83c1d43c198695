"""Vega's helpers for local files."""

import os
import shutil
from pathlib import Path

from vega.storage import files

Place = str | os.PathLike[str]


class FileOps:
    @staticmethod
    def join_path(*parts: Place) -> str:
        return str(Path(*parts))

    @staticmethod
    def exists(path: Place) -> bool:
        return Path(path).exists()

    @staticmethod
    def make_dir(*parts: Place) -> None:
        Path(*parts).mkdir(parents=True, exist_ok=True)

    @staticmethod
    def make_base_dir(*parts: Place) -> None:
        """Make the folder that is to hold this file."""
        FileOps.make_dir(Path(*parts).parent)

    @staticmethod
    def copy_file(src: Place, dst: Place) -> None:
        FileOps.make_base_dir(dst)
        shutil.copy(src, dst)

    @staticmethod
    def copy_folder(src: Place, dst: Place) -> None:
        shutil.copytree(src, dst, dirs_exist_ok=True)

    @staticmethod
    def remove(path: Place) -> None:
        files.remove(Path(path))
