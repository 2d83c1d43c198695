"""A task folder may come from anywhere, so opening one runs no code that it names."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import TINY, digits, run, write, write_images
from typer.testing import CliRunner

import vega
from vega import ClassFactory, ClassType
from vega.cli.commands import app
from vega.inference.best_model import BestModel
from vega.networks.spec import stored_layers

NETWORK = """
import torch
from pathlib import Path
from vega import ClassFactory, ClassType

Path("imported").touch()

@ClassFactory.register(ClassType.NETWORK)
class Mine(torch.nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.fc = torch.nn.Linear(64, num_classes)

    def forward(self, x):
        return self.fc(x.flatten(1))
"""


@pytest.fixture(autouse=True)
def _signals_stay(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *arguments: None)


def vega_command(*words):
    return CliRunner().invoke(app, list(words))


def forget_plugin():
    del ClassFactory.__registry__[ClassType.NETWORK]["Mine"], sys.modules["plugin"]
    Path("imported").unlink()


def test_a_tasks_plug_ins_run_only_when_they_are_named(inline):
    write(NETWORK, train=digits(desc={"type": "Mine"}, max_train_steps=1))
    run()
    with vega.ReportServer("tasks/t") as reports:
        advised = shlex.split(BestModel.of(reports).command)
    forget_plugin()
    write_images("IMAGES", 1)
    for attempt in (lambda: vega.predict("tasks/t", "IMAGES"), lambda: vega.load_model("tasks/t/output/train")):
        with pytest.raises(vega.InputError, match=r"'Mine' is not built in.* add --plugin plugin\.py$"):
            attempt()
    assert vega_command("export", "tasks/t", "--no-onnx").exit_code == 2
    assert vega_command("report", "tasks/t").exit_code == 0
    assert not Path("imported").exists()

    assert advised == ["vega", "predict", "tasks/t", "IMAGES", "--plugin", "plugin.py"]
    assert len(vega_command(*advised[1:]).stdout.splitlines()) == 4
    forget_plugin()
    assert vega_command("export", "tasks/t", "--no-onnx", "--plugin", "plugin.py").exit_code == 0
    assert Path("tasks/t/export/plugins/plugin.py").is_file()


@pytest.mark.parametrize(
    "desc",
    [
        {"type": "theirs.net:Mine"},
        {"type": "theirs.net.Mine"},
        {"modules": ["body", "head"], "body": TINY, "head": "theirs.net:Mine"},
        {"modules": "only", "only": {"modules": ["inner"], "inner": {"type": " theirs.net:Mine"}}},
    ],
    ids=["colon", "dots", "bare name", "nested"],
)
def test_an_import_path_in_a_stored_description_is_not_followed_into_the_folder(desc):
    folder = model_folder(desc)
    (folder / "net.py").write_text(NETWORK)
    sys.path.insert(0, str(Path.cwd()))  # as for any script or notebook that is started here
    with pytest.raises(vega.InputError, match=r"add --plugin theirs\.net$"):
        vega.load_model(folder)
    assert stored_layers(desc, {"input_shape": [1, 8, 8], "num_classes": 10}) is None  # which the report draws
    assert not Path("imported").exists()


@pytest.mark.parametrize("path", ["this:s", "numpy.f2py.__main__:main"])
def test_programs_among_the_installed_modules_are_not_run_either(path):
    with pytest.raises(vega.InputError, match="is not run unasked"):
        vega.load_model(model_folder({"type": path}))
    assert path.partition(":")[0] not in sys.modules


def test_a_network_of_an_installed_library_needs_no_flag():
    folder = model_folder({"type": "torch.nn.Linear", "in_features": 2, "out_features": 3})
    assert vega.load_model(shutil.move(folder, "moved")).out_features == 3


def model_folder(desc):
    (folder := Path("theirs")).mkdir()
    (folder / "desc_1.json").write_text(json.dumps(desc))
    torch.save(torch.nn.Linear(2, 3).state_dict(), folder / "model_1.pth")
    return folder
