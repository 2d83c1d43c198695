"""`vega fit` for segmentation, detection and super-resolution, beside well-known small models given the same time.

ARENA holds `index.json`, and for each task the folders `train` and `test`. A contender gets only `train`, all of the
machine, and the budget, counted from the start of its process. Our file is then scored once on `test` with onnxruntime
alone, on raw pixels. The scores are computed here, and not by the product. Public weights are downloaded beforehand.

All contenders take 100 minutes. With `--results`, the runs in that file are not repeated.
"""

import argparse
import contextlib
import csv
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from common import Results, in_fresh_process, machine, run_folder
from dense_data import boxes_of, images_of, mask_of, pixels, reduced
from PIL import Image

VEGA = Path(sys.executable).parent / "vega"
SCALE = 2
PEERS = {"segmentation": ["lraspp", "unet"], "detection": ["centernet"], "super-resolution": ["fsrcnn"]}
# For segmentation, that is just under half of the smaller peer.
LIMITS = {"segmentation": 950_000, "detection": 999_999, "super-resolution": 24_999}


def mean_iou(task, answer, ignored):
    predicted, true = (
        np.concatenate([read(path).ravel() for path in images_of(task / "test")])
        for read in (lambda path: answer(pixels(path)), mask_of)
    )
    predicted, true = predicted[true != ignored], true[true != ignored]
    return float(
        np.mean(
            [((predicted == k) & (true == k)).sum() / ((predicted == k) | (true == k)).sum() for k in np.unique(true)]
        )
    )


def map50(task, answer):
    """`answer` gives (name, probability, left, top, right, bottom) for each object."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    paths = images_of(task / "test")
    true = [(image, *box) for image, path in enumerate(paths) for box in boxes_of(path)]
    names = sorted({name for _, name, *_ in true})

    def entry(image, name, left, top, right, bottom):
        box = [left, top, right - left, bottom - top]
        return {"image_id": image, "category_id": names.index(name), "bbox": box, "area": box[2] * box[3], "iscrowd": 0}

    found = [
        entry(n, name, *box) | {"score": p} for n, path in enumerate(paths) for name, p, *box in answer(pixels(path))
    ]
    if not found:
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": number} for number in range(len(paths))],
            "categories": [{"id": number} for number in range(len(names))],
            "annotations": [entry(*box) | {"id": number} for number, box in enumerate(true, 1)],
        }
        truth.createIndex()
        scoring = COCOeval(truth, truth.loadRes(found), "bbox")
        scoring.evaluate()
        scoring.accumulate()
        scoring.summarize()
    return float(scoring.stats[1])


def psnr(task, answer):
    figures = []
    for path in images_of(task / "test"):
        small, large = reduced(pixels(path), SCALE)
        difference = (answer(small) - large.astype(float)) @ [65.481, 128.553, 24.966] / 255
        figures.append(10 * np.log10(255**2 / np.mean(difference[SCALE:-SCALE, SCALE:-SCALE] ** 2)))
    return float(np.mean(figures))


def score(task, about, answer):
    if about["kind"] == "segmentation":
        return mean_iou(task, answer, about.get("ignore"))
    return map50(task, answer) if about["kind"] == "detection" else psnr(task, answer)


def our_bicubic(task):
    """Return the PSNR of bicubic enlargement by the product's own reduction and metric."""
    import torch

    from vega.datasets.dense.super_resolution import reduced
    from vega.trainer.dense.super_resolution import Psnr

    metric = Psnr(SCALE)
    for path in images_of(task / "test"):
        small = Image.fromarray(reduced(large := pixels(path), SCALE))
        enlarged = np.array(small.resize((small.width * SCALE, small.height * SCALE), Image.BICUBIC))
        both = enlarged, large[: len(enlarged), : enlarged.shape[1]]
        metric(*(torch.tensor(each).permute(2, 0, 1)[None] / 255 for each in both))
    return metric.summary()


def run_ours(task, about, seed, seconds, folder):
    import onnxruntime

    kind = about["kind"]
    flags = ["--budget", f"{seconds}s", "--seed", str(seed), "--max-parameters", str(LIMITS[kind])]
    flags += ["--ignore-value", str(about["ignore"])] if "ignore" in about else []
    flags += ["--scale", str(SCALE)] if kind == "super-resolution" else []
    inputs, output = images_of(task / "test"), folder / ("predicted.csv" if kind == "detection" else "predicted")
    options = {"cwd": folder, "env": os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}, "check": True}
    with (folder / "log.txt").open("w") as log:
        options |= {"stdout": log, "stderr": subprocess.STDOUT}
        begun = time.monotonic()
        subprocess.run([VEGA, "fit", task / "train", *flags, "-t", "run"], **options)
        spent = time.monotonic() - begun
        subprocess.run([VEGA, "predict", "tasks/run", *inputs, "-o", output], **options)
    session = onnxruntime.InferenceSession(file := folder / "tasks/run/export/model.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map.get("classes", "[]"))

    def answer(image):
        found = session.run(None, {"image": image[None]})[0]
        return [(classes[int(row[1])], *row[2:]) for row in found.tolist()] if kind == "detection" else found[0]

    def agrees(path):
        if kind != "detection":
            return np.array_equal(answer(pixels(path)), Image.open(output / f"{path.stem}.png"))
        with output.open(newline="") as rows:
            written = sorted(float(row["probability"]) for row in csv.DictReader(rows) if row["input"] == str(path))
        own = sorted(row[1] for row in answer(pixels(path)))
        return len(own) == len(written) and np.allclose(own, written, atol=1e-4)

    card = json.loads(file.with_name("model.json").read_text())
    return {
        "score": score(task, about, answer),
        "seconds": spent,
        "parameters": card["parameters"],
        "bytes": file.stat().st_size,
        "agreement": float(np.mean([agrees(path) for path in inputs])),
        "network": card["desc"],
    }


def run_peer(name, task, about, seed, seconds):
    begun = time.monotonic()
    import dense_peers

    network, answer = dense_peers.train(name, task / "train", about, seed, begun + seconds)
    spent, parameters = time.monotonic() - begun, sum(weight.numel() for weight in network.parameters())
    return {"score": score(task, about, answer), "seconds": spent, "parameters": parameters}


def run_once(contender, task, about, seed, seconds, kept):
    if contender != "fit":
        flags = ["--peer", contender, "--tasks", task.name, "--seed", seed, "--seconds", seconds]
        return in_fresh_process(__file__, task.parent, *flags)
    with run_folder(kept, f"{task.name}-{seed}") as folder:
        return run_ours(task, about, seed, seconds, folder)


def main():
    everyone = ["fit", *(name for names in PEERS.values() for name in names)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("arena", type=Path)
    parser.add_argument("--contenders", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--results", type=Path, help="a file with a line of JSON for each run")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the tasks and their logs")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    arena, seed, seconds = options.arena.absolute(), options.seed, options.seconds
    index = json.loads((arena / "index.json").read_text())
    tasks = options.tasks or [name for name, about in index.items() if about["kind"] in PEERS]
    if options.peer:
        return print(json.dumps(run_peer(options.peer, arena / tasks[0], index[tasks[0]], seed, seconds)))
    from huggingface_hub import constants

    from vega.nas.dense_spaces import SegmenterSpace
    from vega.networks.public_weights import fetch

    os.environ["HF_HUB_CACHE"] = constants.HF_HUB_CACHE  # or else it would follow each run's empty cache
    if failure := fetch(SegmenterSpace().encoders)[1]:
        sys.exit(failure)
    results = Results(options.results)
    print(machine(), flush=True)
    for task in tasks:
        if (about := index[task])["kind"] == "super-resolution":
            print(f"{task}: our bicubic gives {our_bicubic(arena / task):.3f} dB", flush=True)
        for contender in (name for name in ("fit", *PEERS[about["kind"]]) if name in options.contenders):
            run = {"task": task, "contender": contender, "seed": seed, "budget": seconds}
            results.measure(run, run_once, contender, arena / task, about, seed, seconds, options.keep)


if __name__ == "__main__":
    main()
