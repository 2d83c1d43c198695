"""`vega fit` and `vega.fit`: the task that they make, what they refuse, and how they resume."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml
from helpers import BIN, command, results, status, wait_until, write_images

import vega
from vega.pipeline.options import Options
from vega.presets import Request
from vega.presets.pipeline_file import compose

# Without a budget the results repeat exactly, and no worker starts ahead of the run.
SHORT = {
    "search.search_algorithm.trials": 2,
    "search.search_algorithm.learners": ["LightGBM", "LinearModel"],
    "folds": 2,
}
SHORT |= {"ensemble.pipe_step.distill": False}
QUICK = {"budget": "none", "overrides": SHORT, "quiet": True, "task_id": "t", "workers": 1}


def table(count=200):
    x = np.random.default_rng(0).normal(50, 10, (count, 2)).round(2)
    return x, np.where(x[:, 0] > 50, "high", "low")


def write_table(count=200):
    x, y = table(count)
    pl.DataFrame({"a": x[:, 0], "b": x[:, 1], "label": y}).write_csv("t.csv")


def test_every_step_is_forecast_when_the_budget_is_switched_off(inline):
    write_table()
    Path("p.yml").write_text(compose(Request(data=Path("t.csv"), targets=["label"]), Options(), Path.cwd()).text)
    overrides = {key: value for key, value in SHORT.items() if key != "folds"}
    steps = vega.estimate("p.yml", budget="none", overrides=overrides, probe_seconds=1).steps
    assert {step.name: step.unknown for step in steps} == dict.fromkeys(["search", "ensemble", "export"])


def test_arrays_become_a_task_whose_file_runs_alone_and_resumes(inline, capsys):
    x, y = table()
    options = QUICK | {"seed": 3, "max_parameters": "0.2k", "max_size": "9kB"}
    result = vega.fit((x, y), **options | {"quiet": False})
    assert result.onnx == Path("tasks/t/export/model.onnx").absolute()
    assert result.size == result.onnx.stat().st_size <= 9000
    assert result.parameters == result.steps["ensemble"].models[0].performance["parameters"] <= 200
    assert (result.metric, result.score > 0.85, result.report.is_file()) == ("auc", True, True)
    closing = capsys.readouterr().out.rpartition("\n\n")[2]
    assert re.match(r"Ship this file: tasks/t/export/model.onnx\n.*\nTo predict: vega predict tasks/t", closing, re.S)
    assert (vega.predict(result.onnx, x)["prediction"] == pl.Series(y)).mean() > 0.9

    general = yaml.safe_load(Path("tasks/t/pipeline.yml").read_text())["general"]
    assert (general["seed"], general["limits"]) == (3, {"parameters": "0.2k", "size": "9kB"})
    Path("tasks/t").rename("moved")
    vega.run("moved/pipeline.yml", task_id="again", quiet=True)
    assert results("tasks/again") == results("moved")
    assert Path("tasks/again/export/model.onnx").is_file()

    Path("moved").rename("tasks/t")
    assert vega.fit((x, y), **options, resume=True).score == result.score
    with pytest.raises(vega.InputError, match="exists already; add --resume"):
        vega.fit((x, y), **options)
    with pytest.raises(vega.InputError, match="--max-size was 9000, and is now 8000"):
        vega.fit((x, y), task_id="t", resume=True, max_size="8kB")
    with pytest.raises(vega.InputError, match="ran with seed 3, not 4"):
        vega.fit((x, y), task_id="t", resume=True, seed=4)
    assert status()["status"] == "finished"

    Path("tasks/early").mkdir()  # as a kill during the check leaves it
    for name in (".fit", "pipeline.yml", "data"):
        Path("tasks/t", name).rename(Path("tasks/early", name))
    vega.fit((x, y), task_id="early", resume=True, budget="none", quiet=True)
    assert results("tasks/early") == results()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "lable"}, "no column 'lable'; did you mean 'label'"),
        ({"max_size": "big"}, "^--max-size: 'big' is not a size"),
        ({"max_size": "1kB"}, r"^--max-size: .* the least is \d+kB"),
        ({"max_latency": "1us"}, r"^--max-latency: .* the least is about [\d.]+ms"),
        ({"budget": "soon"}, "^--budget: 'soon' is not a length of time"),
        ({"seed": -1}, "^--seed: "),
        ({"problem": "clustering"}, "clustering"),
        ({"group": "patient"}, "no column 'patient'"),
        (
            {"overrides": {"ensemble.pipe_step.refitt": 1}},
            "^ensemble.pipe_step.refitt: unknown key; did you mean 'refit'",
        ),
        ({"task_id": "../up"}, "names a folder"),
    ],
)
def test_a_refused_start_names_the_cause_and_leaves_nothing(options, message):
    write_table()
    with pytest.raises(vega.InputError, match=message):
        vega.fit("t.csv", **QUICK | {"output": "runs/mine"} | options)
    assert [path.name for path in Path().iterdir()] == ["t.csv"]


def test_a_folder_of_the_users_is_never_touched_but_what_a_killed_start_left_is_cleared():
    write_table()
    Path("tasks/t/data").mkdir(parents=True)
    Path("tasks/t/pipeline.yml").write_text("mine")
    with pytest.raises(vega.InputError, match="holds other files and is not a task"):
        vega.fit("t.csv", **QUICK)
    assert sorted(path.name for path in Path("tasks/t").iterdir()) == ["data", "pipeline.yml"]
    assert Path("tasks/t/pipeline.yml").read_text() == "mine"

    Path("tasks/t/.fit").touch()
    with pytest.raises(vega.InputError, match="the least is"):
        vega.fit(table(), **QUICK, max_parameters=1)
    assert not list(Path("tasks/t").iterdir())


@pytest.mark.slow
def test_a_killed_command_resumes_with_a_larger_budget_and_init_writes_the_same_file():
    write_table(2000)
    flags = ["t.csv", "--target=label", "--max-parameters=1k", "--seed=1", "--set=search.search_algorithm.trials=2"]
    flags += ["--set=ensemble.pipe_step.distill=false", "--set=search.search_algorithm.learners=[LightGBM,LinearModel]"]
    process = subprocess.Popen([BIN / "vega", "fit", *flags, "--budget=2m", "-t", "t"], stdout=subprocess.DEVNULL)
    try:
        wait_until(lambda: list(Path("tasks/t/workers/search").glob("*/*")), seconds=100)
    finally:
        process.send_signal(signal.SIGKILL)
        process.wait()
    done = command("vega", "fit", "t.csv", "-t", "t", "--resume", "--budget=3m")
    assert done.returncode == 0, done.stderr
    assert (status()["status"], status()["budget_seconds"]) == ("finished", 180)
    assert command("vega", "predict", "tasks/t", "t.csv").stdout.count("\n") == 2001

    Path("elsewhere").mkdir()
    assert command("vega", "init", *flags, "--budget=2m", "-o", "elsewhere/p.yml").returncode == 0
    assert Path("elsewhere/p.yml").read_text() == Path("tasks/t/pipeline.yml").read_text()


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_script_without_a_main_guard_fits_a_torch_dataset_of_images():
    write_images("photos", count=30)
    Path("script.py").write_text(
        "import pathlib, numpy as np, torch, PIL.Image, vega\n"
        "print('the script starts')\n"
        "files = sorted(pathlib.Path('photos').glob('*/*.png'))\n"
        "images = np.stack([np.asarray(PIL.Image.open(file))[:16] for file in files])\n"
        "data = torch.utils.data.TensorDataset(torch.tensor(images).permute(0, 3, 1, 2), torch.arange(90) // 30)\n"
        "data.classes = ['blue', 'green', 'red']\n"
        "result = vega.fit(data, budget='45s', max_parameters='50k', quiet=True)\n"
        "print(result.parameters <= 50_000, *vega.predict(result.onnx, images[::30])['prediction'])\n"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=240)
    assert done.stdout == "the script starts\nTrue blue green red\n", done.stderr


@pytest.mark.parametrize("target", [["wide", "tall"], "tags"])
def test_several_labels_of_a_table_are_learned_from_columns_or_lists(inline, target):
    x, _ = table()
    flags = {"wide": x[:, 0] > 50, "tall": x[:, 1] > 45}
    tags = [";".join(name for name in flags if flags[name][row]) for row in range(len(x))]
    frame = pl.DataFrame({"a": x[:, 0], "b": x[:, 1]} | ({"tags": tags} if target == "tags" else flags))
    result = vega.fit(frame, target=target, **QUICK)
    found = vega.predict(result.onnx, frame.select("a", "b"))
    for name, truth in flags.items():
        assert ((found[f"probability_{name}"].to_numpy() > 0.5) == truth).mean() > 0.9


def test_a_text_column_ships_with_its_tokenizer(inline):
    from tokenizers import Tokenizer

    from vega.models.onnx_runner import OnnxRunner

    notes = [f"Parcel {number} {['came late, and broken', 'was très good'][number % 2]}" for number in range(100)]
    frame = pl.DataFrame({"note": notes, "mood": ["sad", "glad"] * 50})
    result = vega.fit(frame, **QUICK | {"overrides": {"vocabulary": "learned", "folds": 2}})
    new = ["TRÈS GOOD!", "it came late and was broken " * 40, ""]
    ids = [each.ids for each in Tokenizer.from_file("tasks/t/export/tokenizer.json").compile().encode_batch(new)]
    glad = OnnxRunner(result.onnx).predict(np.array(ids))[:, 0]
    assert glad[0] > 0.8 > 0.2 > glad[1]
    np.testing.assert_allclose(
        vega.predict(result.onnx, {"note": new}, every_class=True)["probability_glad"], glad, atol=1e-5
    )
    Path("tasks/t/export/tokenizer.json").unlink()
    with pytest.raises(vega.InputError, match=r"needs the .*tokenizer\.json"):
        vega.predict(result.onnx, {"note": new})
