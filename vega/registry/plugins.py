"""Importing the files and modules named in `general.plugins`."""

import hashlib
import importlib
import importlib.util
import linecache
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType


@dataclass(frozen=True)
class Plugin:
    """A plug-in's module or file. A file's text is kept, so that workers run what the driver checked."""

    module: str
    path: Path | None = None
    source: str = ""

    @classmethod
    def from_file(cls, path: Path) -> "Plugin":
        """Read a plug-in file, without running it."""
        return cls(_module_name(path), path, importlib.util.decode_source(path.read_bytes()))

    def load(self) -> None:
        """Import the plug-in, which registers its components."""
        if self.path is None:
            importlib.import_module(self.module)
            return
        if str(self.path.parent) not in sys.path:
            # At the end, so that the file's neighbors can be imported but shadow nothing.
            sys.path.append(str(self.path.parent))
        module = ModuleType(self.module)
        module.__spec__ = importlib.util.spec_from_file_location(self.module, self.path)
        sys.modules[self.module] = module
        try:
            self.execute(module)
        except BaseException:
            del sys.modules[self.module]
            raise

    def execute(self, module: ModuleType) -> None:
        """Run the stored `source` in a module, so that tracebacks show that text even if the file has changed."""
        module.__file__ = filename = str(self.path)
        linecache.cache[filename] = (len(self.source), None, self.source.splitlines(keepends=True), filename)
        exec(compile(self.source, filename, "exec"), module.__dict__)


def _module_name(path: Path) -> str:
    """Return the name that `import` would give the file, unless that name belongs to another module."""
    if path.stem.isidentifier():
        try:
            spec = importlib.util.find_spec(path.stem)
            if spec is None or (spec.origin and Path(spec.origin).resolve() == path.resolve()):
                return path.stem
        except ValueError:  # a loaded module that has no spec
            pass
    return f"vega_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
