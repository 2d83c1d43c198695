import importlib.util
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from helpers import ROOT, command, digits, needs, trials, write
from hosts import HOROVOD, offline


def stub_distribution(folder):
    """Write what pip leaves of a distribution that also provides `vega`."""
    Path(folder, "other_plots-1.0.dist-info").mkdir(parents=True)
    Path(folder, "other_plots-1.0.dist-info/RECORD").write_text("vega/__init__.py,,\n")


@pytest.mark.parametrize("overwritten", [True, False])
def test_a_clash_with_another_vega_is_explained(overwritten):
    stub_distribution("site")
    if overwritten:
        Path("site/vega").mkdir()
        Path("site/vega/__init__.py").write_text("import a_widget_library")
    done = command("vega", "--version", env=os.environ | {"PYTHONPATH": "site"})
    assert "'other-plots' also installs a package named `vega`" in done.stderr
    assert "pip uninstall other-plots" in done.stderr
    assert done.returncode == (2 if overwritten else 0)


def call(*arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    clutter = shutil.ignore_patterns(".*", "tasks", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=clutter)


@pytest.mark.slow
def test_an_installed_wheel_runs_the_quick_start_outside_the_checkout(source, tmp_path):
    call(sys.executable, "-m", "build", "--outdir", tmp_path, source)  # from the source archive, so that is tested too
    venv.create("clean")
    # With its own cache, and not the test's empty one, uv only links the packages that `make` has fetched.
    needs(uv := os.environ.get("UV"), "uv, which `make test-slow` names in $UV")
    outside = {name: value for name, value in os.environ.items() if name != "XDG_CACHE_HOME"}
    (wheel,) = tmp_path.glob("*.whl")
    call(uv, "pip", "install", "--python=clean", "--constraint", ROOT / "constraints.txt", wheel, env=outside)
    shutil.rmtree(source)
    shutil.copy(ROOT / "examples/quickstart.yml", ".")
    assert call("clean/bin/python", "-c", "import vega; print(vega.__file__)").startswith(str(tmp_path / "clean"))
    call("clean/bin/vega-run", "quickstart.yml", "-t", "t", "--set=search.search_algorithm.trials=2")
    assert trials(1)[0]["performance"]["test_accuracy"] >= 0.95
    assert "test accuracy" in Path("tasks/t/report.html").read_text()
    needs(HOROVOD, "Horovod")
    site = next(Path("clean/lib").glob("*/site-packages")).absolute()
    for name in ("horovod", "cloudpickle", "cffi", "pycparser", "_cffi_backend"):  # building takes minutes
        found = Path(importlib.util.find_spec(name).origin)
        found = found.parent if found.name == "__init__.py" else found
        if not (site / found.name).exists():
            (site / found.name).symlink_to(found)
    write(t=digits(distributed={"world_size": 2}), h=digits("HorovodTrainStep", distributed={"world_size": 2}))
    call(*offline("clean/bin/vega-run", "pipeline.yml", "-t", "ranks"))
    assert [len(trials(step, "tasks/ranks")) for step in (0, 1)] == [1, 1]
    shutil.rmtree("clean")


@pytest.mark.slow
def test_an_install_from_a_git_url_has_every_file(source):
    for words in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m source"):
        call("git", *words.split(), cwd=source)
    call(sys.executable, "-m", "pip", "install", "--no-compile", "--no-deps", "--target=site", f"git+{source.as_uri()}")
    ours, installed = ({path.relative_to(top) for path in top.glob("vega/**/*.*")} for top in (source, Path("site")))
    assert installed == ours
    assert call("site/bin/vega", "--version", env=os.environ | {"PYTHONPATH": "site"}).startswith("vega-nas ")
