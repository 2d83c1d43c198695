"""Two one-core ranks beside one, and beside a hand-written script on the same engine.

All train one network on the same Fashion-MNIST tensors, 64 images a rank and step, in channels_last with fused Adam.
The figure is the median speed of the epochs after the first, over fresh processes that take turns. Run it where
it does no harm that the hand-written script's `horovodrun` listens on every interface, as under `unshare -n`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import machine

NETWORK, BATCH, EPOCHS = {"widths": 16, "depths": 1}, 64, 4
CLOCK = """
import time, vega

@vega.ClassFactory.register(vega.ClassType.CALLBACK)
class Clock(vega.Callback):
    def before_epoch(self, epoch, logs):
        self.begun = time.perf_counter()

    def before_valid(self, logs):
        if self.trainer.is_chief:
            with open("laps", "a") as file:
                print(time.perf_counter() - self.begun, file=file)
"""


def by_hand(engine, steps, data):
    import torch

    import vega
    from vega.datasets.published import FashionMnist
    from vega.trainer.engines.torch.device import keep_freed_memory

    keep_freed_memory()
    images, labels = map(torch.from_numpy, FashionMnist(data_path=data or None).read("train"))
    network = vega.get_network("ConvNet", input_shape=(1, 28, 28), **NETWORK)
    if engine != "horovod":  # which takes only contiguous tensors; the inputs' layout still decides the convolutions'
        network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    if engine == "horovod":
        import horovod.torch as hvd

        hvd.init()
        rank = hvd.rank()
        hvd.broadcast_parameters(list(network.named_parameters()), 0)
        optimizer = hvd.DistributedOptimizer(optimizer, network.named_parameters())
    else:
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        network = network if engine == "unconnected" else torch.nn.parallel.DistributedDataParallel(network)
    for epoch in range(EPOCHS):
        begun = time.perf_counter()
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))[rank::2]
        for rows in order.split(BATCH)[:steps]:
            inputs = (images[rows] / 255).to(memory_format=torch.channels_last)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(inputs), labels[rows]).backward()
            optimizer.step()
        if rank == 0:
            with Path("laps").open("a") as file:
                print(time.perf_counter() - begun, file=file)
    if engine != "horovod":  # Gloo aborts a rank whose peer has left without notice
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def speed(engine, ranks, ours, options):
    trainer = {"epochs": EPOCHS, "max_train_steps": options.steps, "max_valid_steps": 1, "callbacks": "Clock"}
    trainer |= {"distributed": {"launcher": engine, "world_size": ranks}} if engine else {}
    step = {
        "pipe_step": {"type": "TrainPipeStep"},
        "dataset": {
            "type": "FashionMnist",
            "data_path": options.data or None,
            "batch_size": BATCH,
            "transforms": ["ToTensor"],
        },
        "model": {"model_desc": {"type": "ConvNet", **NETWORK}},
        "trainer": trainer,
    }
    script = [Path(__file__).absolute(), "--by-hand", engine, f"--steps={options.steps}", f"--data={options.data}"]
    if ours:
        arguments = ["vega", "p.json"]
    elif engine == "horovod":
        arguments = ["horovod.runner.launch", "--gloo", "-np", "2", sys.executable, *script]
    else:
        arguments = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", *script]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "clock.py").write_text(CLOCK)
        Path(folder, "p.json").write_text(
            json.dumps({"general": {"plugins": "clock.py"}, "pipeline": ["t"], "t": step})
        )
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(
            [sys.executable, "-m", *arguments], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return [ranks * BATCH * options.steps / float(lap) for lap in Path(folder, "laps").read_text().split()[1:]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", default="")
    parser.add_argument("--by-hand", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.by_hand:
        return by_hand(options.by_hand, options.steps, options.data)
    runs = {("", 1, True): [], **{(engine, 2, ours): [] for engine in ("torch", "horovod") for ours in (True, False)}}
    runs["unconnected", 2, False] = []  # two processes that share no gradients, which is the most that two ranks can do
    for _ in range(options.rounds):
        for run, speeds in runs.items():
            speeds += speed(*run, options)
    medians = {run: statistics.median(speeds) for run, speeds in runs.items()}
    print(machine())
    for (engine, ranks, ours), speeds in runs.items():
        own = medians[engine, ranks, ours]
        beside = (
            f"; {own / medians['', 1, True]:.2f} x one, {own / medians[engine, 2, False]:.2f} x by hand"
            if engine and ours
            else ""
        )
        name = f"{engine}, {'ours' if ours else 'by hand'}" if engine else "one process"
        print(f"{name}: {own:,.0f} images/s ({min(speeds):,.0f} to {max(speeds):,.0f}){beside}")


if __name__ == "__main__":
    main()
