import gzip
from pathlib import Path

import pytest
import torch
from helpers import click_rows, command, digits, open_data, performance, problems, step_problems
from tfrecord.writer import TFRecordWriter

import vega
from vega.datasets import loaders
from vega.datasets.tables import click_files

LOG = {"type": "Criteo", "data_path": "log", "buckets": 101, "batch_size": 64}
ROWS = click_rows(300)


def text(rows=ROWS, separator="\t"):
    return "".join(separator.join(row) + "\n" for row in rows)


def read(content=None):
    if content is not None:
        Path("log").write_bytes(content.encode() if isinstance(content, str) else content)
    source = open_data(LOG).train.parts[0].source
    return [part.tolist() for part in source.read_block(range(len(source)))]


def write_records(name, as_bytes):
    writer = TFRecordWriter("log")
    for row in ROWS:
        features = {name("I", n): (float(cell), "float") for n, cell in enumerate(row[1:14], start=1) if cell}
        for n, cell in ((n, cell) for n, cell in enumerate(row[14:], start=1) if cell):
            features[name("C", n)] = (cell.encode(), "byte") if as_bytes else (int(cell, 16), "int")
        writer.write(features | {"label": (int(row[0]), "int")})
    writer.close()


def test_a_row_is_log_counts_and_bucket_codes():
    inputs, labels = read(text([["1", "-1", "", "7", *["0"] * 10, "000000ca", "", *["ffffffff"] * 24]] * 20))
    assert inputs[0][:3] == pytest.approx([-0.693147, 0, 2.079442])
    assert (inputs[0][13:16], labels[0]) == ([3, 0, 96], 1)


def test_every_form_gives_the_same(monkeypatch):
    clean = read(text())
    monkeypatch.setattr(click_files, "_CHUNK_BYTES", 5000)
    header = ",".join(["label", *(f"x{n}" for n in range(39))])
    assert read(f"\ufeffClicks\n{header}\n{text(separator=',')}\n\n".replace("\n", "\r\n")) == clean
    assert read(gzip.compress(text().encode())) == clean
    write_records(lambda kind, n: f"{kind}{n}", as_bytes=True)
    assert read() == clean
    write_records(
        lambda kind, n: f"int-feature-{n}" if kind == "I" else f"categorical-feature-{n + 13}", as_bytes=False
    )
    assert read() == clean


NAMES = ["Label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
SAVED_AS = {
    "a last separator": lambda rows: text([[*row, ""] for row in rows]),
    "a title, semicolons and old line ends": lambda rows: ("Clicks\n\n" + text(rows, ";")).replace("\n", "\r"),
    "rows of separators": lambda rows: text([*rows, [""] * len(rows[0])]),
    "words for missing": lambda rows: text([[cell or "NaN" for cell in row] for row in rows], ","),
    "numbered columns": lambda rows: text([list(map(str, range(len(rows[0])))), *rows], ","),
    "named columns in another order": lambda rows: text(
        [["7" if number else "Id", *row[::-1]] for number, row in enumerate([NAMES[-len(rows[0]) :], *rows])], ","
    ),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_log_as_people_save_it_gives_the_same_with_or_without_labels(form):
    clean = read(text(ROWS[:40]))
    assert read(SAVED_AS[form](ROWS[:40])) == clean
    Path("new").write_text(SAVED_AS[form]([row[1:] for row in ROWS[:40]]))
    (inputs,) = click_files.CriteoPreprocessor(LOG["buckets"]).read(Path("new"))
    assert inputs.tolist() == clean[0]


@pytest.mark.parametrize(
    ("first", "message"),
    [
        (["", *ROWS[0][1:]], "log:1: cell 1 is '', not 0 or 1"),
        (["1", "1.702", *ROWS[0][2:]], "log:1: cell 2 is '1.702', which can be read in two ways"),
    ],
)
def test_a_bad_first_row_is_not_passed_over_or_misread(first, message):
    with pytest.raises(vega.InputError, match=message):
        read(text([first, *ROWS[:40]]))


def test_damage_is_named(monkeypatch):
    def problem():
        return step_problems(digits(desc="WideDeep", dataset=LOG), reads_data=True)

    monkeypatch.setattr(click_files, "_CHUNK_BYTES", 5000)
    for row, message in (
        (ROWS[0][:-1], "the row has 39 cell(s)"),
        (["2", *ROWS[0][1:]], "cell 1 is '2', not 0 or 1"),
        ([*ROWS[0][:-1], "xyz"], "cell 40"),
    ):
        Path("log").write_text(text([*ROWS[:99], row, *ROWS[:5]]))
        assert f"log:100: {message}" in problem()
    write_records(lambda kind, n: f"{kind}{n}", as_bytes=True)
    Path("log").write_bytes(Path("log").read_bytes()[:-9])
    assert "record 300: it is damaged or cut short" in problem()


def test_a_folder_is_read_in_order_and_each_epoch_has_every_row_once(monkeypatch):
    monkeypatch.setattr(loaders, "_BLOCK_ROWS", 7)
    monkeypatch.setattr(loaders, "_BLOCKS_MIXED", 4)
    clean = read(text())
    Path("log").unlink()
    Path("log").mkdir()
    files = {"day_2": ROWS[:100], "day_10": ROWS[100:], "readme.txt": [["hello"]], "test.txt": [r[1:] for r in ROWS]}
    for name, rows in files.items():
        Path("log", name).write_text(text(rows))
    assert read() == clean
    data = open_data(LOG)
    loader, epochs = loaders.make_loader(data.train, training=True), []
    for epoch in (0, 1, 0):
        loader.set_epoch(epoch)
        assert [len(labels) for _, labels in loader] == [64, 64, 64, 24]
        epochs.append(torch.cat([inputs for inputs, _ in loader]).tolist())
    assert epochs[0] == epochs[2] != epochs[1]
    assert sorted(epochs[1]) == sorted(clean[0][:216])
    assert (
        torch.cat([labels for _, labels in loaders.make_loader(data.test, training=False)]).tolist() == clean[1][240:]
    )


def test_wide_and_deep_learns_it_and_init_knows_it():
    Path("log").write_text(text(click_rows(2000)))
    found = performance(
        digits(desc={"type": "WideDeep", "widths": [16]}, dataset=LOG, epochs=4, optimizer={"params": {"lr": 0.01}})
    )
    assert (found["test_auc"] > 0.9, found["test_log_loss"] < 0.45) == (True, True)
    assert "click log" in command("vega", "init", "log").stdout
    assert problems(strict=True, reads_data=True) == []


def test_only_a_whole_word_names_a_split():
    Path("log").mkdir()
    for name, count in {"latest.txt": 100, "interval_1.txt": 50, "eval.txt": 30, "TestSet.txt": 20}.items():
        Path("log", name).write_text(text(click_rows(count, seed=count)))
    data = open_data(LOG)
    assert [len(data.train), len(data.val), len(data.test)] == [150, 30, 20]


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ({"mixup": True}, "mixup: blends inputs"),
        ({"augment": {"Rotate": {"level": 1}}}, "augment: needs images"),
        ({"dataset": LOG | {"transforms": ["ToTensor"]}}, "transforms: do not apply"),
    ],
)
def test_augmentation_that_cannot_apply_is_refused(step, said):
    Path("log").write_text(text())
    assert said in step_problems(digits(desc={"type": "MLP"}, **{"dataset": LOG} | step), reads_data=True)
