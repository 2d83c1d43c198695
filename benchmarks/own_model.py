"""`vega.compress` on three networks from timm, beside uniform magnitude pruning.

ARENA holds `flowers/train/<class>/` and `flowers/test/<class>/`. Each network is first fine-tuned at 128 pixels on four
fifths of the training images. `vega.compress` then gets those, the other fifth for validation, and the budget. Its
limits are a sixth of the size of the network's ONNX file in floats, and that file's latency divided by 2.5.

The peer cuts the same share of every group of channels by the size of their weights, with Torch-Pruning. That share is
the least, in steps of 5%, at which its file is nearly as fast as ours, whatever its size. It is then fine-tuned on the
labels for as long as our step `tune` took. `uniform` ships floats, and `uniform-int8` is quantized as our file is.

Every file is scored once on the test images, and timed for one image on one thread, with onnxruntime alone.
"""

import argparse
import copy
import io
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch_pruning
from common import Results, machine, run_folder
from own_model_data import MODELS, SIDE, fine_tuned, loaders, step

import vega
from vega.inference.onnx_int8 import in_form

SMALLER, FASTER = 6, 2.5
PEERS = {"uniform": "float32", "uniform-int8": "int8"}
NEARLY = 0.95  # a peer with this part of our speed counts as equally fast
PEERS_RATE = 0.3  # times that of the first fine-tuning


def exported(model):
    ends = {"input_names": ["input"], "output_names": ["output"], "dynamic_axes": {"input": [0], "output": [0]}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (torch.zeros(2, 3, SIDE, SIDE),), file := io.BytesIO(), dynamo=False, **ends)
    return file.getvalue()


def session_of(graph):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(graph, options)


def latencies(*graphs, seconds=3):
    """Return each file's median milliseconds in its quietest round. The files take turns, so noise meets all alike."""
    sessions, item = list(map(session_of, graphs)), {"input": np.zeros((1, 3, SIDE, SIDE), np.float32)}

    def once(session):
        begun = time.perf_counter()
        session.run(None, item)
        return 1000 * (time.perf_counter() - begun)

    rounds, until = [], time.monotonic() + seconds
    while time.monotonic() < until:
        rounds.append([statistics.median(once(each) for _ in range(15)) for each in sessions])
    return np.min(rounds, 0)


def figures(graph, original, held_out):
    session, (own, whole) = session_of(graph), latencies(graph, original)
    hits = [session.run(None, {"input": images.numpy()})[0].argmax(1) == labels.numpy() for images, labels in held_out]
    ratios = {"smaller": len(original) / len(graph), "faster": whole / own}
    return {"accuracy": float(np.concatenate(hits).mean()), "bytes": len(graph), "latency": own, **ratios}


def run_ours(name, model, data, options):
    original = exported(model)
    (whole,) = latencies(original, seconds=20)  # a slow spell of a shared host would make the limit lax
    limits = {"max_size": len(original) // SMALLER, "max_latency": round(whole / FASTER, 3)}
    with run_folder(options.keep, f"{name}-{options.seed}") as folder:
        begun = time.monotonic()
        result = vega.compress(model, *data[:2], budget=options.seconds, seed=options.seed, output=folder, **limits)
        spent = {"seconds": time.monotonic() - begun, "tuning_seconds": result.steps["tune"].seconds}
        return figures(result.onnx.read_bytes(), original, data[2]) | spent | {"parameters": result.parameters}


def uniformly_pruned(model, share):
    model, sample = copy.deepcopy(model), torch.zeros(2, 3, SIDE, SIDE)
    # An attention's heads are written into its code, so its projection keeps its outputs, as it does with us.
    whole = [model.get_classifier(), *(layer for name, layer in model.named_modules() if name.endswith("qkv"))]
    importance = torch_pruning.importance.GroupMagnitudeImportance()
    with warnings.catch_warnings(action="ignore"):
        torch_pruning.pruner.BasePruner(
            model, sample, importance, pruning_ratio=share, ignored_layers=whole, round_to=8
        ).step()
    return model


def run_peer(peer, name, model, data, ours, seed):
    torch.manual_seed(seed)
    original, calibration = exported(model), [images.numpy() for (images, _), _ in zip(data[0], range(4), strict=False)]

    def shipped(pruned):
        return in_form(exported(pruned), PEERS[peer], calibration)

    for share in (twentieths / 20 for twentieths in range(19)):  # in turn, since a narrower layer is not always faster
        own, whole = latencies(shipped(uniformly_pruned(model, share)), original)
        if whole / own >= NEARLY * ours["faster"]:
            break
    pruned = uniformly_pruned(model, share).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(pruned.parameters(), fused=True)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEERS_RATE * MODELS[name][2], total_steps=10_001)
    begun, batches = time.monotonic(), []
    while (done := (time.monotonic() - begun) / ours["tuning_seconds"]) < 1:
        batches = batches or list(data[0])
        step(pruned, optimizer, *batches.pop())
        while cycle.last_epoch < int(done * 10_000):  # the cycle spans the time, however many steps fit
            cycle.step()
    sizes = {"share": share, "parameters": sum(weight.numel() for weight in pruned.parameters())}
    in_floats = figures(exported(pruned), original, data[2])["accuracy"]
    return figures(shipped(pruned), original, data[2]) | sizes | {"accuracy_in_floats": in_floats}


def summarize(runs):
    originals = {run["model"]: run["accuracy"] for run in runs if run["method"] == "original"}
    for method in ("compress", *PEERS):
        if own := [run for run in runs if run["method"] == method]:
            lost = 100 * statistics.mean(originals[run["model"]] - run["accuracy"] for run in own)
            smaller, faster = (statistics.geometric_mean(run[key] for run in own) for key in ("smaller", "faster"))
            print(f"{method}: {lost:.1f} points lost, {smaller:.1f} times as small, {faster:.1f} times as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("arena", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--validate", action="store_true", help="score on the validation images, as for tuning")
    parser.add_argument("--results", type=Path, help="a file with a line of JSON for each run")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the fine-tuned networks and the tasks")
    options = parser.parse_args()
    train, val, test = loaders(options.arena / "flowers")
    data, results = (train, val, val if options.validate else test), Results(options.results)
    print(machine(), flush=True)
    for name in options.models:
        model = fine_tuned(name, train, options.keep)
        run = {"model": name, "seed": options.seed, "budget": options.seconds, "validates": options.validate}
        results.measure(run | {"method": "original"}, figures, *[exported(model)] * 2, data[2])
        ours = results.measure(run | {"method": "compress"}, run_ours, name, model, data, options)
        for peer in options.peers:
            results.measure(run | {"method": peer}, run_peer, peer, name, model, data, ours, options.seed)
    summarize([run for run in results.runs if (run["budget"], run["validates"]) == (options.seconds, options.validate)])


if __name__ == "__main__":
    main()
