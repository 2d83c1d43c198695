"""The benchmarks keep running. Their figures are never asserted here."""

import gzip
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from dense_helpers import write_shapes
from helpers import BIN, ROOT, command, needs, write_idx
from hosts import RAY, offline
from PIL import Image
from sklearn.datasets import load_digits, load_wine

from vega.datasets.published import FashionMnist

pytestmark = pytest.mark.slow
lengthy = pytest.mark.lengthy


def benchmark(name, *flags):
    done = command("python", ROOT / "benchmarks" / name, *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@lengthy
def test_a_few_seeded_kills():
    assert "faults: none" in benchmark("crash_run.py", "--kills=5", "--seed=1")


def test_trial_overhead():
    assert "ours / Optuna's" in benchmark("trial_overhead.py", "--trials=200", "--optuna-trials=5", "--rounds=1")


@lengthy
def test_throughput():
    write_idx("idx", train=700)
    flags = [f"--data={Path('idx').absolute()}", "--network=6k", "--steps=2", "--epochs=1", "--rounds=1"]
    assert "hand-tuned" in benchmark("throughput.py", *flags)


@lengthy
def test_time_example():
    short = ["--set=search.search_algorithm.trials=1", "--set=train.trainer.epochs=1"]
    assert "checkpoints" in benchmark("time_example.py", ROOT / "examples/quickstart.yml", *short)


def test_search_tables():
    rows = "".join(f"{a},{b},{(a - 7) ** 2 + abs(b - 3)}\n" for a in range(12) for b in range(12))
    Path("t.csv.gz").write_bytes(gzip.compress(f"a,b,value\n{rows}".encode()))
    parameters = dict.fromkeys("ab", {"kind": "ordinal", "choices": list(range(12))})  # noqa: RUF024
    Path("index.json").write_text(
        json.dumps({"t": {"file": "t.csv.gz", "best": 0, "median": 12, "parameters": parameters}})
    )
    assert "ratio at 50 trials" in benchmark("search_tables.py", ".", "--seeds=1")


def test_search_schedulers_and_curves():
    rows = [["lr", *(f"step_{n}" for n in range(51))]]
    rows += [[row + 1, *(row % 7 + 1 / (n + 1) for n in range(51))] for row in range(30)]
    Path("c.csv.gz").write_bytes(gzip.compress("\n".join(",".join(map(str, row)) for row in rows).encode()))
    Path("index.json").write_text(json.dumps({"c": {"file": "c.csv.gz", "best": 0, "median": 3, "parameters": ["lr"]}}))
    assert "Hyperband" in benchmark("search_schedulers.py", ".", "--seeds=1")
    assert "our share" in benchmark("search_curves.py", ".", "--seeds=1")


@lengthy
def test_search_functions():
    assert "mean hypervolume" in benchmark("search_functions.py", "--seeds=1")


@lengthy
def test_own_data():
    assert "streamed clicks x 10" in benchmark("own_data.py", "--images=20", "--rows=100")


@lengthy
def test_start_up():
    assert "speed_up_process" in benchmark("start_up.py", "--rounds=1")


@lengthy
def test_table_reading():
    assert "Decimal commas" in benchmark("table_reading.py", "--rows=20000", "--repeats=1")


def test_many_workers():
    assert "AutoSearch" in benchmark("many_workers.py", "--workers=10", "--trials=40")


@lengthy
@pytest.mark.parametrize(
    ("name", "flags", "line"),
    [
        ("nas_ranking.py", ["--networks=3", "--supernet-epochs=1", "--spaces=cells"], "supernet"),
        ("nas_methods.py", ["--seconds=40", "--methods=DARTS"], "two trainings"),
        ("nas_compression.py", ["--epochs=1", "--trials=2", "--width=2"], "milliseconds for 64"),
    ],
)
def test_architecture_search(name, flags, line):
    needs(Path(FashionMnist.installed_in[0]).is_dir(), "Debian's dataset-fashion-mnist")
    assert line in benchmark(name, "--seeds=1", "--steps=1", *flags)


@lengthy
def test_ray_overhead():
    needs(RAY, "Ray")
    command = offline(BIN / "python", ROOT / "benchmarks/ray_overhead.py", "--trials=3", "--rounds=1")
    assert "ours / Tune's" in subprocess.check_output(command, text=True)


@lengthy
@pytest.mark.parametrize("contender", ["optuna", "plain", "middle"])
def test_headline(contender):
    needs(Path(FashionMnist.installed_in[0]).is_dir(), "Debian's dataset-fashion-mnist")
    assert "test accuracy" in benchmark("headline.py", "--seconds=150", f"--only={contender}")


@lengthy
def test_arena_tables():
    frame = load_wine(as_frame=True).frame.sample(frac=1, random_state=0)
    Path("wine").mkdir()
    frame[:130].to_csv("wine/train.csv", index=False)
    frame[130:].to_csv("wine/test.csv", index=False)
    Path("index.json").write_text(json.dumps({"wine": {"kind": "table-class", "target": "target"}}))
    shown = benchmark("arena_tables.py", ".", "--seconds=30", "--contenders", "small", "catboost", "--million=2000")
    assert "small / catboost" in shown
    assert "0 passed the budget and 0 the limit" in shown
    assert '2,000 rows: {"error": 0.' in shown


@lengthy
def test_arena_images():
    digits = load_digits(n_class=3)
    for number, (image, label) in enumerate(zip(digits.images[:200], digits.target, strict=False)):
        (folder := Path("digits", "train" if number < 150 else "test", str(label))).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype("uint8")).save(folder / f"{number}.png")
    Path("index.json").write_text(json.dumps({"digits": {"kind": "image-class"}}))
    flags = ["--seeds=1", "--seconds=30", "--contenders", "small", "plain", "random"]
    shown = benchmark("arena_images.py", ".", *flags)
    assert "small / plain" in shown
    assert "0 passed the budget and 0 the limit; least agreement 100.00%" in shown


@lengthy
def test_own_model():
    digits = load_digits(n_class=3)
    for number, (image, label) in enumerate(zip(digits.images[:120], digits.target, strict=False)):
        (folder := Path("flowers", "train" if number < 90 else "test", str(label))).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype("uint8")).save(folder / f"{number}.png")
    assert "uniform-int8: " in benchmark("own_model.py", ".", "--seconds=90", "--models=mobilenetv2")


@lengthy
def test_arena_dense():
    for part, seed in (("train", 0), ("test", 1)):
        write_shapes(f"shapes/{part}", seed=seed)
        shutil.rmtree(f"shapes/{part}/labels")
    Path("index.json").write_text(json.dumps({"shapes": {"kind": "segmentation"}}))
    shown = benchmark("arena_dense.py", ".", "--seconds=30", "--contenders", "fit", "unet")
    assert ('"agreement": 1.0' in shown, '"contender": "unet"' in shown) == (True, True)
