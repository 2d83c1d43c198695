"""What the benchmarks share."""

import json
import platform
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {psutil.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}"


def in_fresh_process(script, *arguments):
    """Run a benchmark's own script again, and return the JSON on its last line."""
    done = subprocess.run([sys.executable, script, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@contextmanager
def run_folder(kept, name):
    """Give one run a folder, below `kept` or else temporary. If a command fails, end with the `log.txt` in it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = kept.absolute() / name if kept else Path(scratch)
        shutil.rmtree(folder, ignore_errors=True)  # of a run that was interrupted
        folder.mkdir(parents=True, exist_ok=True)
        try:
            yield folder
        except subprocess.CalledProcessError:
            sys.exit((folder / "log.txt").read_text())


class Results:
    """A benchmark's runs. With a file, which has a line of JSON for each, those of earlier calls are not repeated."""

    def __init__(self, file):
        self._file = file
        self.runs = [json.loads(line) for line in file.read_text().splitlines()] if file and file.exists() else []

    def measure(self, run, function, *arguments):
        """Print and return the result of a run, which `function` measures unless it is known."""
        if not (done := next((earlier for earlier in self.runs if run.items() <= earlier.items()), None)):
            self.runs.append(done := run | function(*arguments))
            if self._file:
                self._file.write_text("".join(f"{json.dumps(each)}\n" for each in self.runs))
        print(json.dumps(done), flush=True)
        return done
