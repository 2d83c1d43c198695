import importlib
import sys
import types
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
from helpers import ROOT, command, problems, run, search, write

import vega
from vega import ClassFactory, ClassType
from vega.compat import OLD_PATHS
from vega.registry.builtins import BUILT_INS


def test_register_by_name_alias_and_string_kind():
    @ClassFactory.register("network", alias="Other")
    class Net:
        def __init__(self, width=1, depth=1):
            self.size = width, depth

    params = {"type": "Other", "width": 2, "depth": 2}
    assert ClassFactory.get_instance(ClassType.NETWORK, params, depth=3).size == (2, 3)
    assert params == {"type": "Other", "width": 2, "depth": 2}
    assert ClassFactory.get_instance(ClassType.NETWORK, "other").size == (1, 1)
    assert ClassFactory.get_instance(ClassType.NETWORK, {}) is None
    assert ClassFactory.__registry__["network"]["Other"] is Net
    assert not ClassFactory.is_exists(ClassType.NETWORK, "Net")
    with pytest.raises(ValueError, match="no network is registered as 'Net'"):
        ClassFactory.get_cls(ClassType.NETWORK, "Net")


def test_a_duplicate_replaces_with_a_warning():
    with pytest.warns(UserWarning, match="replaces the network"):
        ClassFactory.register_cls(dict, ClassType.NETWORK, alias="ResNet")
    assert ClassFactory.get_cls(ClassType.NETWORK, "ResNet") is dict


def test_packages_register_at_once_or_lazily(tmp_path):
    module = types.ModuleType("things")
    vars(module).update(Shown=dict, _hidden=list, number=3)
    ClassFactory.register_from_package(module)
    assert ClassFactory.names(ClassType.GENERAL) == ["Shown"]

    Path("late").mkdir()
    Path("late/nets.py").write_text("class Late: pass")
    sys.path.append(str(tmp_path))
    ClassFactory.lazy_register("late", {"nets": ["network:Late"]})
    assert ClassFactory.is_exists(ClassType.NETWORK, "Late")
    assert "late.nets" not in sys.modules
    assert ClassFactory.get_cls(ClassType.NETWORK, "Late").__name__ == "Late"


@pytest.mark.parametrize("kind", BUILT_INS)
def test_every_built_in_loads_and_is_described(kind):
    for name in ClassFactory.names(kind):
        component = ClassFactory.get_cls(kind, name)
        assert component.__doc__ or not component.__module__.startswith("vega"), name


def test_public_names_resolve():
    assert all(getattr(vega, name) for name in vega.__all__)


@pytest.mark.parametrize("path", OLD_PATHS)
def test_vegas_import_paths_work(path):
    folder = ROOT.joinpath(*path.split(".")[:-1])
    assert PathFinder.find_spec(path, [str(folder)]) is None
    module = importlib.import_module(path)
    for entry in " ".join(OLD_PATHS[path].values()).split():
        assert getattr(module, entry.partition("=")[0]).__name__ == entry.rpartition("=")[2]


def test_a_plugin_that_raises_is_reported_at_its_own_line():
    write("\n1 / 0")
    (problem,) = problems()
    assert "pipeline.yml:3: general.plugins[0]: ZeroDivisionError" in problem
    assert f"plugin.py:{len(Path('plugin.py').read_text().splitlines())})" in problem


def test_plugins_may_import_neighbours_and_bear_any_name():
    Path("my code").mkdir()
    Path("my code/helper.py").write_text("OFFSET = 10")
    Path("my code/random.py").write_text(
        "import random, helper, vega\n"
        "vega.ClassFactory.register('trainer', alias='fit')(lambda trial: helper.OFFSET + random.randint(1, 1))"
    )
    write("", general={"plugins": ["my code/random.py"]})
    assert run().best_value == 11


def test_components_of_a_script_reach_workers_and_an_unpicklable_one_fails_alone():
    Path("script.py").write_text(f"""
import dataclasses, enum, pickle, vega
stream = (n for n in range(9))
print("script body")
class Scale(enum.Enum):
    THREE = 3
@dataclasses.dataclass
class Box:
    x: int
def scaled(x): return Scale.THREE.value * pickle.loads(pickle.dumps(Box(x))).x
@vega.ClassFactory.register("trainer")
def fit(trial): return {{"loss": scaled(2)}}
@vega.ClassFactory.register("trainer")
def stuck(trial): return next(stream)
step = {search(2)}
print(vega.run({{"pipeline": ["s"], "s": step}}, quiet=True, workers=2).best_value)
vega.run({{"pipeline": ["s"], "s": step}}, quiet=True, overrides={{"s.trainer.type": "stuck"}})
""")
    done = command("python", "script.py")
    assert done.stdout.split("\n")[:-1] == ["script body", "6"]
    assert "'stuck' cannot be sent to a worker" in done.stderr


def test_an_instance_gets_the_callers_own_tensors():
    import torch

    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = ClassFactory.get_instance(ClassType.OPTIMIZER, {"type": "SGD", "params": [weight]})
    assert optimizer.param_groups[0]["params"][0] is weight


def test_a_lazy_name_without_a_kind_may_be_an_alias():
    Path("late_part.py").write_text("import vega\nvega.ClassFactory.register_cls(int, 'network', 'Aliased')")
    sys.path.append(str(Path.cwd().parent))
    ClassFactory.lazy_register(Path.cwd().name, {"late_part": ["Aliased"]})
    assert ClassFactory.get_cls(ClassType.NETWORK, "Aliased") is int


def test_a_scripts_classes_keep_their_parents_and_their_modules_in_a_worker():
    Path("settings.py").write_text("SCALE = 1")
    Path("library.py").write_text("""
import contextvars, typing
STATE = contextvars.ContextVar("state")
class Items(typing.Generic[typing.TypeVar("Item")]):
    def __len__(self): return 5
""")
    Path("script.py").write_text(f"""
import library, settings, vega
from library import Items
settings.SCALE = 100
class Mine(Items): pass
def inherits(trial): return len(Mine())
def chooses(trial): return vega.choose("width", [7, 8]) * settings.SCALE
def uses_a_library(trial): return library.STATE.get(9)
for function in (inherits, chooses, uses_a_library):
    vega.ClassFactory.register("trainer")(function)
steps = {{name: {search(1)} | {{"trainer": name}} for name in ("inherits", "chooses", "uses_a_library")}}
result = vega.run({{"pipeline": list(steps), **steps}}, quiet=True)
print([step.models[0].performance for step in result.steps.values()])
""")
    done = command("python", "script.py")
    assert done.stdout == f"{[{'loss': 5}, {'loss': 700}, {'loss': 9}]}\n", done.stderr


@pytest.mark.parametrize("code", ["import vega", "import vega_nas_launcher; vega_nas_launcher.main()"])
def test_windows_is_sent_to_wsl(code):
    done = command("python", "-c", f"import pathlib, sys; sys.platform = 'win32'; {code}")
    assert "install vega-nas inside WSL" in done.stderr
    assert ("Traceback" in done.stderr) == (code == "import vega")
