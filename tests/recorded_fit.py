"""Writes the records and files that `vega fit` leaves, with made-up figures, for the tests of what shows them."""

import base64
import io
import json
import math
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

from PIL import Image

import vega
from vega.html_report.page import write_page
from vega.inference.best_model import BestModel
from vega.report.answer import answer_of
from vega.report.item_results import ItemResults, Mistake, item_results_name
from vega.report.records import PASSED_ON, Status, StepRecord, TrialRecord
from vega.storage.layout import TaskFolder, weights_name

ORIGIN = {
    "name": "timm/mobilenetv3_small_100.lamb_in1k",
    "revision": "0123456789abcdef",
    "license": "apache-2.0",
    "url": "https://huggingface.co/timm/mobilenetv3_small_100.lamb_in1k",
}
FITTED = {"input_shape": [3, 96, 96], "num_classes": 3, "origin": ORIGIN}
DESC = {"type": "Backbone", "name": "mobilenetv3_small_100", "depth": 8}
COSTS = {"parameters": 312_345, "macs": 9_000_000}
PETS = {"cat": {"cat": 45, "dog": 5}, "dog": {"dog": 27, "cat": 1, "fox": 2}, "fox": {"fox": 3}}


def item_results(answers, path="photos/{}/{}.jpg"):
    """The results of a model that, for each true class, gave these answers this often."""
    names = list(answers)
    pairs = Counter({(names.index(a), names.index(b)): n for a, row in answers.items() for b, n in row.items()})
    wrong = [[true, said, count] for (true, said), count in pairs.most_common() if true != said]
    Image.radial_gradient("L").resize((96, 72)).save(picture := io.BytesIO(), "JPEG")
    thumbnail = base64.b64encode(picture.getvalue()).decode()
    predicted = sum((Counter(row) for row in answers.values()), Counter())
    return ItemResults(
        target="class",
        items=pairs.total(),
        classes=names,
        support=[sum(row.values()) for row in answers.values()],
        predicted=[predicted[name] for name in names],
        correct=[row.get(name, 0) for name, row in answers.items()],
        confusions=wrong,
        mistakes=[Mistake(path.format(names[a], n), [a], [b], 0.97, thumbnail) for a, b, n in wrong[:24]],
        sample=[],
    )


def candidates(count):
    """Probed candidates, of which the first six are fine-tuned and exportable instead. The first is the winner."""
    rng, tuned = random.Random(0), [312_345, 20_111, 55_000, 140_000, 700_000, 1_500_000]
    for number in range(1, count + 1):
        is_tuned, side = number <= len(tuned), rng.choice([64, 96, 128])
        parameters = tuned[number - 1] if is_tuned else int(10 ** rng.uniform(4, 6.4))
        error = 0.9 - 0.125 * math.log10(parameters) + (-0.08 if is_tuned else rng.uniform(0, 0.1) + 4 / side)
        performance = {"balanced_accuracy": 1 - error, "parameters": parameters, "file_bytes": parameters + 30_000}
        transforms = [
            {"Resize": [side, side]},
            "RandomHorizontalFlip",
            {"type": "Normalize", "mean": [0.5], "std": [1]},
        ]
        yield TrialRecord(
            id=number,
            status=Status.FINISHED if number == 1 else Status.STOPPED,
            hps={
                "network.stages": int(2 * math.log10(parameters)) - 7,
                "dataset.transforms": transforms,
                "trainer.epochs": 3,
            },
            desc=DESC,
            fitted_to=FITTED,
            performance=performance | ({"file_latency": parameters**0.5 / 500} if is_tuned else {}),
            extras={"stage": "tuned" if is_tuned else "probe", "exportable": is_tuned}
            | ({"found_by": 1} if number > 1 else {}),
            started=1.0,
            ended=2.0,
        )


def write_fit(task="tasks/t", results=None, count=40, limits=None, later=None):
    """Leave a finished task. `later` gives the steps between `train` and `export`, as what they change in the model."""
    folder, results = TaskFolder(Path(task).absolute()), results or item_results(PETS)
    recalls = [hits / items for hits, items in zip(results.correct, results.support, strict=True) if items]
    scores = {"test_balanced_accuracy": sum(recalls) / len(recalls), "test_loss": 0.3}
    found = list(candidates(count))
    model = replace(found[0], performance=scores | COSTS, extras={})
    if later is None:
        later = {"refit": {"performance": {"train_loss": 0.1} | COSTS, "fitted_to": FITTED | {"seen": {"test": "0"}}}}
    steps = {"search": found, "train": [model]}
    steps |= {name: [model := replace(model, **changes)] for name, changes in later.items()}
    steps["export"] = [replace(model, started=None)]
    folder.root.mkdir(parents=True)
    with vega.ReportServer.writing(folder) as reports:
        run = {"started": 0.0, "spent": 0.0, "config": {"general": {"limits": limits or {"size": "500kB"}}}}
        reports.store.update_task(status="finished", seconds=290.0, runs=[run])
        for position, (name, trials) in enumerate(steps.items()):
            record = StepRecord(
                name=name,
                type="SearchPipeStep" if name == "search" else "FullyTrainPipeStep",
                position=position,
                status=Status.FINISHED,
                message=PASSED_ON if name == "export" else None,
                objectives={"balanced_accuracy": "max"},
                basis={"inputs": {list(steps)[position - 1]: ""}} if position else {},
            )
            with reports.store.transaction():
                reports.store.save_step(record)
                for trial in trials:
                    reports.store.save_trial(name, trial)
            for trial in trials[:6]:
                folder.trial(name, trial.id).mkdir(parents=True)
                (folder.trial(name, trial.id) / weights_name(trial.id)).touch()
            if name == "train":
                results.write(folder.trial(name, 1) / item_results_name(1))
            reports.publish(name, trials[:1])
        files = {"model.onnx": {"bytes": 342_345, "latency": 1.25, "metrics": {}}}
        card = {"format": 1, "checked_on": 80, "metric": "balanced_accuracy", "form": "int8", "files": files}
        card |= {name: getattr(model, name) for name in ("id", "desc", "hps", "performance", "fitted_to")}
        folder.export.mkdir()
        (folder.export / "model.json").write_text(json.dumps(card))
        return write_page(reports, has_driver=False).read_text()


def answer(task="tasks/t"):
    with vega.ReportServer(task) as reports:
        return answer_of(reports, BestModel.of(reports))
