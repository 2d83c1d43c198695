"""`vega fit` on folders of images, beside a plain fine-tuning and beside its own pipeline without the search.

ARENA holds `index.json`, and for each of its tasks of the kind `image-class` the folders `train/<class>/` and
`test/<class>/`. A contender gets only `train`, all of the machine, and the budget, counted from the start of its
process. Our file is then scored once on `test` with onnxruntime alone, on raw pixels. The error is the mean of the
classes' error rates. Public weights are downloaded beforehand, and each run begins with an empty image cache.

All contenders, with three seeds, take eleven hours. With `--results`, the runs in that file are not repeated.
"""

import argparse
import csv
import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import yaml
from common import Results, in_fresh_process, machine, run_folder
from PIL import Image

VEGA = Path(sys.executable).parent / "vega"
LIMIT = 300_000
CONTENDERS = {
    "fit": "vega fit",
    "small": "vega fit --max-parameters 300k",
    "plain": "MobileNetV3-Small, fine-tuned for the whole budget",
    "fixed": "one network and recipe under the limit for all tasks, with the whole budget",
    "random": "a random candidate under the limit, with that recipe and the whole budget",
    "fit-long": "vega fit, with three times the budget",
    "small-long": "vega fit --max-parameters 300k, with three times the budget",
}
RATIOS = [("fit", "plain"), ("small", "plain"), ("small", "fixed"), ("small", "random")]
RATIOS += [("fit-long", "fit"), ("small-long", "small")]
FIXED_BACKBONE, FIXED_SIZE = "mobilenetv3_small_100", 128  # cut as deep as a mild pruning allows


def labeled_files(folder):
    return sorted((path, path.parent.name) for path in folder.glob("*/*"))


def balanced_error(predicted, true):
    predicted, true = np.array(predicted), np.array(true)
    return float(np.mean([np.mean(predicted[true == name] != name) for name in np.unique(true)]))


def write_without_search(train, file, seed, is_random):
    """Write the pipeline of `vega fit` with a given network and recipe in the place of its search."""
    from vega.config.limits import Limits
    from vega.config.node import Node
    from vega.datasets.images.survey import Survey
    from vega.inference.shipping import Shipment
    from vega.nas.subnetworks.algorithm import SubnetworkSearch
    from vega.nas.subnetworks.recipe import Augmentation, Conditions, hyperparameters
    from vega.nas.subnetworks.space import Space, usual_sizes
    from vega.trainer.job import Role
    from vega.trainer.trial_config import Candidate, resolve

    pipeline, files = yaml.safe_load(file.read_text()), labeled_files(train)
    search, classes = pipeline.pop("search"), {name for _, name in files}
    space = Space(search["dataset"]["channels"], len(classes), Limits(parameters=LIMIT), Shipment())
    cuts = space.cuts(FIXED_BACKBONE, FIXED_SIZE)
    candidate = next(space.pruned(cuts, space.count_within(cuts)))
    if is_random:
        rng = random.Random(f"{train.parent.name} {seed}")
        side = math.sqrt(math.prod(Survey(len(files), lambda row: files[row][0]).typical_size))
        allowed = []
        while not allowed:  # no part of the transformer is within the limit
            cuts = space.cuts(rng.choice(SubnetworkSearch().backbones), rng.choice(usual_sizes(side, False)))
            within = space.count_within(cuts)
            allowed = [*cuts[:within], *space.pruned(cuts, within)]
        candidate = rng.choice(allowed)
    safe = Augmentation(brightness=True)  # with small shifts. Mirroring and cropping each harm some tasks
    hps = hyperparameters(candidate, Conditions(augmentation=safe, epochs=20, images=len(files)))
    hps |= {"network.dropout": 0.2, "network.views": "shifted"}  # which the search mostly adds too
    config = resolve(Node.of(search), Candidate.of("benchmark", hps, {}), Role.TRAIN)
    sections = config.section.plain()
    model = sections["model"] | {"model_desc": config.desc.plain()}
    for name in ("train", "refit"):
        own = Node.of(sections["trainer"]).merged(Node.of(pipeline[name]["trainer"]).without("ref")).plain()
        own["epochs"] *= 10  # so that only the budget ends it
        pipeline[name] |= {"dataset": sections["dataset"], "model": model, "trainer": own}
    pipeline["pipeline"].remove("search")
    file.write_text(yaml.safe_dump(json.loads(json.dumps(pipeline))))


def run_ours(contender, task, seed, seconds, folder):
    import onnxruntime

    from vega.report.server import ReportServer

    flags = ["--budget", f"{seconds}s", "--seed", str(seed)]
    flags += [] if contender.startswith("fit") else ["--max-parameters", str(LIMIT)]
    options = {"cwd": folder, "env": os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}, "check": True}
    with (folder / "log.txt").open("w") as log:
        options |= {"stdout": log, "stderr": subprocess.STDOUT}
        command = [VEGA, "fit", task / "train", *flags, "-t", "run"]
        if contender in ("fixed", "random"):
            subprocess.run([VEGA, "init", task / "train", *flags, "-o", "pipeline.yml"], **options)
            write_without_search(task / "train", folder / "pipeline.yml", seed, contender == "random")
            command = [VEGA.with_name("vega-run"), "pipeline.yml", "-t", "run"]
        begun = time.monotonic()
        subprocess.run(command, **options)
        spent = time.monotonic() - begun
        subprocess.run([VEGA, "predict", "tasks/run", task / "test", "-o", "predicted.csv"], **options)
    session = onnxruntime.InferenceSession(file := folder / "tasks/run/export/model.onnx")
    classes, files = json.loads(session.get_modelmeta().custom_metadata_map["classes"]), labeled_files(task / "test")
    pixels = (np.asarray(Image.open(path).convert("RGB"))[None] for path, _ in files)
    predicted = [classes[session.run(["probabilities"], {"image": image})[0].argmax()] for image in pixels]
    ours = read_predictions(folder / "predicted.csv")
    with ReportServer(folder / "tasks/run") as reports:
        model = reports.models("refit")[0]
    return {
        "error": balanced_error(predicted, [name for _, name in files]),
        "seconds": spent,
        "parameters": model.performance["parameters"],
        "bytes": file.stat().st_size,
        "agreement": statistics.mean(
            ours[path.parts[-2:]] == own for (path, _), own in zip(files, predicted, strict=True)
        ),
        "network": model.desc | {"size": model.fitted_to["input_shape"][-1]},
    }


def read_predictions(path):
    with path.open(newline="") as file:
        return {Path(row["input"]).parts[-2:]: row["prediction"] for row in csv.DictReader(file)}


def run_plain(task, seed, seconds):
    """Fine-tune as a practitioner would in ten minutes: the middle square, shifts and flips, AdamW and one cycle."""
    begun = time.monotonic()
    import timm
    import torch
    from PIL import ImageOps

    def read(folder):
        files = labeled_files(folder)
        squares = [ImageOps.fit(Image.open(path).convert("RGB"), (128, 128), Image.BILINEAR) for path, _ in files]
        return torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2), [name for _, name in files]

    def normalized(images):
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        return ((images / 255 - mean) / std).contiguous(memory_format=torch.channels_last)

    torch.manual_seed(seed)
    images, names = read(task / "train")
    classes = sorted(set(names))
    labels = torch.tensor([classes.index(name) for name in names])
    network = timm.create_model("mobilenetv3_small_100.lamb_in1k", pretrained=True, num_classes=len(classes))
    network = network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.5e-3, total_steps=10_001)
    start, batches = time.monotonic(), []
    while (done := (time.monotonic() - start) / (seconds - (start - begun))) < 1:
        batches = batches or [rows for rows in torch.randperm(len(labels)).split(32) if len(rows) > 1]
        rows, (top, left) = batches.pop(), torch.randint(0, 17, (2,)).tolist()
        shifted = torch.nn.functional.pad(images[rows], [8] * 4, "reflect")[..., top : top + 128, left : left + 128]
        inputs = torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, shifted.flip(3), shifted)
        torch.nn.functional.cross_entropy(network(normalized(inputs)), labels[rows], label_smoothing=0.1).backward()
        optimizer.step()
        optimizer.zero_grad()
        while cycle.last_epoch < int(done * 10_000):  # the cycle spans the time, however many steps fit
            cycle.step()
    spent = time.monotonic() - begun
    images, names = read(task / "test")
    with torch.no_grad():
        predicted = torch.cat([network.eval()(normalized(batch)).argmax(1) for batch in images.split(64)])
    error = balanced_error([classes[number] for number in predicted], names)
    return {"error": error, "seconds": spent, "parameters": sum(weight.numel() for weight in network.parameters())}


def run_once(contender, task, seed, seconds, kept):
    if contender == "plain":
        return in_fresh_process(__file__, task.parent, "--plain", task.name, "--seed", seed, "--seconds", seconds)
    with run_folder(kept, f"{task.name}-{contender}-{seed}") as folder:
        return run_ours(contender, task, seed, seconds, folder)


def budget_of(contender, seconds):
    return 3 * seconds if contender.endswith("long") else seconds


def summarize(runs, tasks):
    errors = {}
    for run in runs:
        errors.setdefault((run["contender"], run["task"]), []).append(run["error"])
    for contender in CONTENDERS:
        if cells := [(task, own) for task in tasks if (own := errors.get((contender, task)))]:
            shown = (f"{task} {statistics.mean(own):.3f} ({min(own):.3f} to {max(own):.3f})" for task, own in cells)
            print(f"{contender}: {', '.join(shown)}")
    for ours, theirs in RATIOS:
        pairs = {task: (errors.get((ours, task)), errors.get((theirs, task))) for task in tasks}
        # No mistake at all counts as half a percent, so that the ratio exists.
        ratios = {t: max(np.mean(a), 0.005) / max(np.mean(b), 0.005) for t, (a, b) in pairs.items() if a and b}
        if ratios:
            each = ", ".join(f"{task} {ratio:.2f}" for task, ratio in ratios.items())
            print(f"{ours} / {theirs}: {statistics.geometric_mean(ratios.values()):.2f} ({each})")
    ours = [run for run in runs if run["contender"] != "plain"]
    late = sum(run["seconds"] > run["budget"] for run in ours)
    large = sum(run["parameters"] > LIMIT for run in ours if not run["contender"].startswith("fit"))
    agreement = min((run["agreement"] for run in ours), default=1)
    print(f"of our {len(ours)} runs, {late} passed the budget and {large} the limit; least agreement {agreement:.2%}")


def main():
    listing = "\n".join(f"  {name}: {meaning}" for name, meaning in CONTENDERS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("arena", type=Path)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--results", type=Path, help="a file with a line of JSON for each run")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the tasks and their logs")
    parser.add_argument("--plain", help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    arena = options.arena.absolute()
    if options.plain:
        return print(json.dumps(run_plain(arena / options.plain, options.seed, options.seconds)))
    from huggingface_hub import constants

    from vega.nas.subnetworks.algorithm import SubnetworkSearch
    from vega.networks.public_weights import fetch

    os.environ["HF_HUB_CACHE"] = constants.HF_HUB_CACHE  # or else it would follow each run's empty cache
    if failure := fetch(SubnetworkSearch().backbones)[1]:
        sys.exit(failure)
    index = json.loads((arena / "index.json").read_text())
    tasks = options.tasks or [name for name, about in index.items() if about["kind"] == "image-class"]
    results = Results(options.results)
    print(machine(), flush=True)
    for seed in range(options.seeds):
        for task in tasks:
            for contender in options.contenders:
                budget = budget_of(contender, options.seconds)
                run = {"task": task, "contender": contender, "seed": seed, "budget": budget}
                results.measure(run, run_once, contender, arena / task, seed, budget, options.keep)
    summarize([run for run in results.runs if run["budget"] == budget_of(run["contender"], options.seconds)], tasks)


if __name__ == "__main__":
    main()
