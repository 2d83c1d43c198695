"""`vega fit` on tables and texts, beside CatBoost, AutoGluon, and TF-IDF with logistic regression.

ARENA holds `index.json`, and for each of its tasks of the kinds `table-class` and `table-number` the files `train.csv`
and `test.csv`. A contender gets only `train.csv` and all of the machine. Our budget counts from the start of the
process, and AutoGluon's time limit only from its call of `fit`. Our file is scored once on the raw columns of
`test.csv`, with onnxruntime alone, and for text with its tokenizer. The error is 1 - AUC for two classes, the log loss
for more, and the RMSE for a number.

AutoGluon runs only with `--autogluon`, the Python of an environment that has it. `--million` also fits a made-up
table of a million rows by 50 columns, and measures the memory of all its processes together.

Everything takes about 100 minutes a seed. With `--results`, the runs in that file are not repeated.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from common import Results, machine, run_folder
from sklearn import metrics

VEGA = Path(sys.executable).parent / "vega"
OURS = {"fit": (120, None), "small": (120, 200_000), "quick": (20, None), "text": (300, None)}  # seconds and bytes
FOR_TEXT = ("text", "tfidf")
CONTENDERS = (*OURS, "catboost", "medium", "best", "tfidf")
RATIOS = [("fit", "catboost"), ("fit", "autogluon"), ("small", "catboost"), ("quick", "catboost"), ("fit", "quick")]
RATIOS += [("text", "tfidf")]


def error_of(answers, classes, true):
    if classes is None:
        return float(np.sqrt(np.mean((np.ravel(answers) - true.to_numpy(float)) ** 2)))
    places = true.astype(str).map({str(name): place for place, name in enumerate(classes)}).to_numpy()
    if len(classes) == 2:
        return 1 - metrics.roc_auc_score(places, answers[:, 1])
    return float(-np.log(answers[np.arange(len(places)), places].clip(1e-6)).mean())


def run_file(path, table):
    """Give an ONNX file the raw columns of a table, and return its answers and its classes."""
    import onnxruntime
    from tokenizers import Tokenizer

    session, cells = onnxruntime.InferenceSession(path), pd.read_csv(table, dtype=str, keep_default_na=False)
    words = path.with_name("tokenizer.json")
    tokenizer, answers = Tokenizer.from_file(str(words)).compile() if words.exists() else None, []
    for start in range(0, len(cells), 64):
        feed = {}
        for entry in session.get_inputs():
            column = cells[entry.name][start : start + 64]
            if entry.type == "tensor(int64)":
                feed[entry.name] = np.array([each.ids for each in tokenizer.encode_batch(column.tolist())])
            elif entry.type == "tensor(string)":
                feed[entry.name] = column.to_numpy(object)
            else:
                feed[entry.name] = pd.to_numeric(column, errors="coerce").to_numpy(np.float32)
        answers.append(session.run(None, feed)[0])
    return np.concatenate(answers), json.loads(session.get_modelmeta().custom_metadata_map.get("classes", "null"))


def watched(command, **options):
    """Run a command, and return its seconds and the most memory that its processes held together."""
    begun, peak = time.monotonic(), 0
    process = psutil.Popen(command, **options)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(True)]))
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.monotonic() - begun, peak


def run_ours(task, target, seed, seconds, most_bytes, folder):
    flags = ["--target", target, "--budget", f"{seconds}s", "--seed", str(seed), "-t", "run"]
    flags += ["--max-size", str(most_bytes)] if most_bytes else []
    with (folder / "log.txt").open("w") as log:
        options = {"cwd": folder, "stdout": log, "stderr": subprocess.STDOUT}
        options["env"] = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
        spent, memory = watched([VEGA, "fit", task / "train.csv", *flags], **options)
        watched([VEGA, "predict", "tasks/run", task / "test.csv", "--every-class", "-o", "predicted.csv"], **options)
    answers, classes = run_file(file := folder / "tasks/run/export/model.onnx", task / "test.csv")
    ours = pd.read_csv(folder / "predicted.csv")[[f"probability_{name}" for name in classes or ()] or ["prediction"]]
    card = json.loads(file.with_name("model.json").read_text())
    return {
        "error": error_of(answers, classes, pd.read_csv(task / "test.csv")[target]),
        "seconds": spent,
        "budget": seconds,
        "bytes": file.stat().st_size,
        "limit": most_bytes,
        "memory": memory,
        "difference": float(abs(ours.to_numpy() - answers).max() / (1 if classes else answers.std())),
        "members": [member["model"]["type"] for member in card["desc"]["members"]],
    }


def run_peer(contender, task, about, seed):
    train, test = (pd.read_csv(task / name) for name in ("train.csv", "test.csv"))
    target, is_number, begun = about["target"], about["kind"] == "table-number", time.monotonic()
    true = test.pop(target)
    if contender == "tfidf":
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline

        steps = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LogisticRegression(C=20, max_iter=1000)
        model, test = make_pipeline(*steps).fit(train["text"], train[target]), test["text"]
    elif contender == "catboost":
        import catboost

        wanted = train.pop(target)
        train, test = (frame.replace(r"^\s+$", np.nan, regex=True) for frame in (train, test))
        words = [name for name in train if pd.to_numeric(train[name], errors="coerce").count() < train[name].count()]
        train, test = (
            pd.DataFrame({n: c.fillna("").astype(str) if n in words else pd.to_numeric(c) for n, c in frame.items()})
            for frame in (train, test)
        )
        kind = catboost.CatBoostRegressor if is_number else catboost.CatBoostClassifier
        model = kind(cat_features=words, random_seed=seed, verbose=False, allow_writing_files=False).fit(train, wanted)
    else:
        from autogluon.tabular import TabularPredictor

        metric = "root_mean_squared_error" if is_number else "roc_auc" if train[target].nunique() == 2 else "log_loss"
        model = TabularPredictor(target, "regression" if is_number else None, metric, verbosity=0)
        model.fit(train, presets=contender, time_limit=OURS["fit"][0])
    spent, answers = (
        time.monotonic() - begun,
        np.asarray(model.predict(test) if is_number else model.predict_proba(test)),
    )
    classes = None if is_number else list(model.class_labels if contender in ("medium", "best") else model.classes_)
    return {"error": error_of(answers, classes, true), "seconds": spent}


def run_once(contender, task, about, seed, options):
    if contender not in (*OURS, "million"):
        python = options.autogluon.absolute() if contender in ("medium", "best") else sys.executable
        command = [python, Path(__file__).absolute(), task.parent, "--peer", contender, task.name, str(seed)]
        quiet = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "AWS_EC2_METADATA_DISABLED": "true"}
        with tempfile.TemporaryDirectory() as scratch:
            done = subprocess.run(command, stdout=subprocess.PIPE, cwd=scratch, env=quiet, check=True)
        return json.loads(done.stdout.splitlines()[-1])
    seconds, most_bytes = OURS.get(contender, (600, None))
    with run_folder(options.keep, f"{task.name}-{contender}-{seed}") as folder:
        return run_ours(task, about["target"], seed, options.seconds or seconds, most_bytes, folder)


def write_million(folder, rows):
    """Write a table of 40 numbers and 10 categories, of which some decide a class together."""
    import polars as pl

    rng = np.random.default_rng(0)
    numbers, codes = rng.normal(size=(rows + 20_000, 40)).round(4), rng.zipf(1.5, (rows + 20_000, 10)) % 200
    logits = numbers[:, :5].sum(1) / 2 + numbers[:, 5] * numbers[:, 6] + rng.normal(size=200)[codes[:, 0]]
    columns = {f"x{place}": column for place, column in enumerate(numbers.T)}
    columns |= {f"c{place}": "v" + pl.Series(column).cast(pl.String) for place, column in enumerate(codes.T)}
    frame = pl.DataFrame(columns | {"label": np.where(logits + rng.logistic(size=len(logits)) > 0, "yes", "no")})
    folder.mkdir()
    frame[:rows].write_csv(folder / "train.csv")
    frame[rows:].write_csv(folder / "test.csv")


def summarize(runs, tasks):
    found = {}
    for run in runs:
        found.setdefault((run["contender"], run["task"]), []).append(run["error"])
    errors = {key: statistics.mean(own) for key, own in found.items()}
    for task in tasks:
        if presets := [errors[name, task] for name in ("medium", "best") if (name, task) in errors]:
            errors["autogluon", task] = min(presets)
    for contender in CONTENDERS:
        if cells := [f"{task} {errors[contender, task]:.5g}" for task in tasks if (contender, task) in errors]:
            print(f"{contender}: {', '.join(cells)}")
    for ours, theirs in RATIOS:
        if ratios := {t: errors[ours, t] / errors[theirs, t] for t in tasks if {(ours, t), (theirs, t)} <= set(errors)}:
            each = ", ".join(f"{task} {ratio:.3f}" for task, ratio in ratios.items())
            print(f"{ours} / {theirs}: {statistics.geometric_mean(ratios.values()):.3f} ({each})")
    ours = [run for run in runs if "budget" in run]
    late = sum(run["seconds"] > run["budget"] for run in ours)
    large = sum(run["bytes"] > run["limit"] for run in ours if run["limit"])
    largest = max((run["difference"] for run in ours), default=0)
    print(
        f"of our {len(ours)} runs, {late} passed the budget and {large} the limit; they differ by at most {largest:.1g}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("arena", type=Path)
    parser.add_argument("--contenders", nargs="*", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--seconds", type=int, help="in place of each of our own budgets")
    parser.add_argument("--autogluon", type=Path, metavar="PYTHON")
    parser.add_argument("--million", type=int, nargs="?", const=1_000_000, metavar="ROWS")
    parser.add_argument("--results", type=Path, help="a file with a line of JSON for each run")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the tasks and their logs")
    parser.add_argument("--peer", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    arena = options.arena.absolute()
    index = json.loads((arena / "index.json").read_text())
    if options.peer:
        contender, task, seed = options.peer
        return print(json.dumps(run_peer(contender, arena / task, index[task], int(seed))))
    from huggingface_hub import constants

    from vega.datasets.tables.text import minilm_file

    os.environ["HF_HUB_CACHE"] = constants.HF_HUB_CACHE  # or else it would follow each run's empty cache
    tasks = options.tasks or [name for name, about in index.items() if about["kind"].startswith("table")]
    if "text" in options.contenders and any(index[task].get("text") for task in tasks):
        minilm_file("vocab.txt"), minilm_file("model.safetensors")
    results = Results(options.results)
    contenders = [name for name in options.contenders if options.autogluon or name not in ("medium", "best")]
    print(machine(), flush=True)
    for seed in range(options.seeds):
        for task in tasks:
            for contender in (name for name in contenders if (name in FOR_TEXT) == bool(index[task].get("text"))):
                run = {"task": task, "contender": contender, "seed": seed}
                results.measure(run, run_once, contender, arena / task, index[task], seed, options)
    summarize(results.runs, tasks)
    if options.million:
        with tempfile.TemporaryDirectory() as scratch:
            write_million(task := Path(scratch, "million"), options.million)
            print(f"{options.million:,} rows: {json.dumps(run_once('million', task, {'target': 'label'}, 0, options))}")


if __name__ == "__main__":
    main()
