"""Pruning a trained ResNet-20 to half its MACs, and rounding it to a mean of four bits a weight.

Fine-tuning is more training, so a control gives the whole network as many more epochs as the pruned one gets.
"""

import statistics

import torch
from nas_common import Lab, parser, spread, winner

import vega
from vega.trainer.evaluator import measure_latency

RESNET_20 = {"type": "ResNet", "depth": 20, "stages": 3}
PARENT = "{local_base_path}/output/whole"
ROWS = ("whole", "control", "pruned", "rounded")


def pipeline(lab, epochs, trials, width):
    def training(epochs, source=None, **trainer):
        step = lab.step("FullyTrainPipeStep", epochs, use_amp="auto", valid_interval=epochs, **trainer)
        step["pipe_step"] |= {"models_folder": source} if source else {}
        return step

    def search(algorithm):
        step = lab.step("SearchPipeStep", with_train=False, max_valid_steps=4)
        step["pipe_step"]["models_folder"] = PARENT
        return step | {"search_algorithm": algorithm | {"trials": trials, "objective_keys": "loss"}}

    tuning = max(1, epochs // 3)
    return {
        "whole": training(epochs, desc=RESNET_20 | {"base_channel": width}),
        "control": training(tuning, PARENT, lr=0.003),
        "prune": search({"type": "PruneEA", "macs_ratio": 0.5, "policy": {"random_samples": trials // 2}}),
        "pruned": training(tuning, lr=0.003, distill={"teacher": PARENT}),
        "round": search({"type": "QuantEA", "mean_bits": 4, "policy": {"random_samples": trials // 2}}),
        "rounded": training(max(1, epochs // 8), lr=0.0005),
    }


def latencies(task, batch_size):
    """Taken in turn, so that the machine's moods hit both alike."""
    models = {name: vega.load_model(f"{task}/output/{name}") for name in ("whole", "pruned")}
    inputs = torch.zeros(batch_size, 1, 28, 28).contiguous(memory_format=torch.channels_last)
    times = {name: [] for name in models}
    for name in [*models] * 9:
        model = models[name].to(memory_format=torch.channels_last)
        times[name].append(measure_latency(model, inputs, torch.device("cpu"), threads=1))
    return {name: statistics.median(own) for name, own in times.items()}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--epochs", type=int, default=16)
    arguments.add_argument("--trials", type=int, default=16)
    arguments.add_argument("--width", type=int, default=16)
    options = arguments.parse_args()
    lab = Lab(options)
    steps = pipeline(lab, options.epochs, options.trials, options.width)
    tasks = list(lab.map(lambda seed: lab.run(steps, seed=seed), range(options.seeds)))
    results = [{name: winner(task["steps"][name])["performance"] for name in ROWS} for task in tasks]
    for name in ROWS:
        own = [result[name] for result in results]
        change = (100 * (result[name]["test_accuracy"] - result["whole"]["test_accuracy"]) for result in results)
        print(
            f"{name}: test accuracy {spread(100 * each['test_accuracy'] for each in own)}, change {spread(change)}, "
            f"million MACs {spread((each['macs'] / 1e6 for each in own), 1)}, "
            f"bits a weight {spread(each.get('weight_bits', 32) for each in own)}"
        )
    for batch_size in (1, 64):
        times = [latencies(task["task_dir"], batch_size) for task in tasks]
        shown = (f"{name} {spread(each[name] for each in times)}" for name in times[0])
        print(f"milliseconds for {batch_size} on one thread:", ", ".join(shown))


if __name__ == "__main__":
    main()
