"""A cached image folder beside a per-image DataLoader, and streaming at one and ten times the data.

The folder holds JPEGs of 128 x 128 pixels, cut at random from scikit-learn's two photographs. Both loops train the
same network on 32-pixel crops with a flip; the first epoch is left out. Streaming is timed for a second epoch through
`vega-run`, and memory is the peak of its largest process, in a run that also converts or checks the data.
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

import numpy as np
from common import in_fresh_process, machine
from PIL import Image

NETWORK = {"type": "ConvNet", "widths": 8, "depths": 1}
EPOCHS, BATCH = 4, 64
CLOCK = """
import time, vega
from vega.trainer.timing import peak_memory

@vega.ClassFactory.register(vega.ClassType.CALLBACK)
class Clock(vega.Callback):
    def before_epoch(self, epoch, logs):
        self.begun = time.perf_counter()

    def before_valid(self, logs):
        with open("epochs", "a") as file:
            print(time.perf_counter() - self.begun, self.trainer.train_loader.items, file=file)

    def after_train(self, logs):
        with open("memory", "w") as file:
            print(peak_memory(), file=file)
"""
DRIVER = "import sys, vega, vega.trainer.timing as m; vega.run(sys.argv[1], quiet=True); print(m.peak_memory())"


def write_images(folder, count):
    from sklearn.datasets import load_sample_images

    rng = np.random.default_rng(0)
    for label, photo in enumerate(load_sample_images().images):
        (folder / str(label)).mkdir(parents=True)
        for number in range(count // 2):
            top, left = rng.integers(0, 290), rng.integers(0, 500)
            Image.fromarray(photo[top : top + 128, left : left + 128]).save(
                folder / str(label) / f"{number}.jpg", quality=90
            )


def write_clicks(path, count):
    rng = np.random.default_rng(0)
    rows = zip(rng.integers(0, 99, (min(count, 20_000), 13)), rng.integers(0, 2**32, (20_000, 26)), strict=False)
    lines = [
        "\t".join([str(counts[0] % 2), *map(str, counts), *(f"{h:08x}" for h in hashes)]) + "\n"
        for counts, hashes in rows
    ]
    with path.open("w") as file:
        file.writelines(lines[number % len(lines)] for number in range(count))


def ours(folder, dataset, network, epochs):
    """Return the seconds and items of each epoch but the first, and the peak memory."""
    trainer = {"epochs": epochs, "callbacks": "Clock"}
    step = {
        "pipe_step": {"type": "TrainPipeStep"},
        "dataset": dataset,
        "model": {"model_desc": network},
        "trainer": trainer,
    }
    (folder / "clock.py").write_text(CLOCK)
    (folder / "epochs").unlink(missing_ok=True)
    (folder / "p.json").write_text(
        json.dumps({"general": {"plugins": "clock.py"}, "pipeline": ["train"], "train": step})
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    driver = subprocess.check_output([sys.executable, "-c", DRIVER, "p.json"], cwd=folder, env=environment)
    laps = [tuple(map(float, line.split())) for line in (folder / "epochs").read_text().splitlines()]
    return laps[1:], max(int(driver), int((folder / "memory").read_text()))


def per_image(folder, workers):
    import torch

    import vega

    files = sorted(Path(folder).rglob("*.jpg"))

    class Folder(torch.utils.data.Dataset):
        def __len__(self):
            return len(files)

        def __getitem__(self, index):
            top, left, flip = torch.randint(0, 6, (3,)).tolist()
            image = Image.open(files[index]).convert("RGB").resize((37, 37), Image.Resampling.BILINEAR)
            image = image.crop((left, top, left + 32, top + 32))
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip % 2 else image
            return (torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255 - 0.5) / 0.5, int(files[index].parent.name)

    network = vega.get_network("ConvNet", widths=8, depths=1, num_classes=2).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    loader = torch.utils.data.DataLoader(Folder(), BATCH, True, num_workers=workers, persistent_workers=workers > 0)
    rates = []
    for _ in range(EPOCHS):
        begun = time.perf_counter()
        for images, labels in loader:
            torch.nn.functional.cross_entropy(network(images.to(memory_format=torch.channels_last)), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        rates.append(len(files) / (time.perf_counter() - begun))
    return statistics.median(rates[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=3000)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--per-image", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.per_image:
        return print(per_image(options.per_image[0], int(options.per_image[1])))
    print(machine())
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        images = {"type": "ClassificationDataset", "image_size": 32, "batch_size": BATCH}
        for times in (1, 10):
            write_images(folder / f"images{times}", options.images * times)
            write_clicks(folder / f"clicks{times}", options.rows * times)
        laps = ours(folder, images | {"data_path": "images1"}, NETWORK, EPOCHS)[0]
        rate = statistics.median(items / seconds for seconds, items in laps)
        print(f"cached folder: {rate:,.0f} images/s")
        for workers in (0, 2):
            theirs = in_fresh_process(__file__, "--per-image", folder / "images1", workers)
            print(f"DataLoader with {workers} workers: {theirs:,.0f} images/s; ours is {rate / theirs:.2f} x")
        streams = {
            "images": (images | {"cached": False}, NETWORK),
            "clicks": ({"type": "Criteo", "buckets": 1000}, "WideDeep"),
        }
        for name, (dataset, network) in streams.items():
            for times in (1, 10):
                ((seconds, items),), memory = ours(folder, dataset | {"data_path": f"{name}{times}"}, network, 2)
                print(
                    f"streamed {name} x {times}: {items:,.0f} in {seconds:.2f} s; {memory / 1e6:.0f} MB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
