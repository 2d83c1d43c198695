"""What a release stored must open, report, resume and predict as it did then. See fixtures/create.py."""

import json
from pathlib import Path

import pytest
from helpers import TASK, digits, lines, run, write
from pinned import FIXTURES, assert_as_recorded, describe_task, predictions, unpack, vega_command

import vega
from vega.report.store import FORMAT_VERSION
from vega.storage.layout import TaskFolder

RECORDED = {
    (version, name): record
    for version in range(1, FORMAT_VERSION + 1)
    for name, record in json.loads((FIXTURES / f"format-{version}/recorded.json").read_bytes()).items()
}
# Processors and library versions round differently, and training or 8-bit activations magnify that.
SAME_WEIGHTS, TRAINED_FURTHER, INT8 = 1e-5, 1e-3, 0.02
RESIZED_IMAGES = 0.01  # versions of Pillow differ by one level of grey in some pixels of a tall image


def cases(wanted):
    """Run a test for each fixture whose name is wanted."""
    return pytest.mark.parametrize(("version", "name"), [(version, name) for version, name in RECORDED if wanted(name)])


def is_task(name):
    return not name.startswith(("export", "backup"))


def restored(version, name):
    unpack(name, version)
    return RECORDED[version, name]


def resume(record, **options):
    return vega.run(record["pipeline"], task_id="task", output=".", resume=True, quiet=True, **options)


def allowed(record, tolerance):
    return tolerance + (RESIZED_IMAGES if record["inputs"].endswith("new-images") else 0)


def assert_predicts(record, tolerance):
    found = {model: predictions(model, record["inputs"]) for model in record["predictions"]}
    assert_as_recorded(found, record["predictions"], allowed(record, tolerance))


def assert_resumed_as_recorded(record):
    assert lines("epochs.log") == record["epochs run on resuming"]
    assert_as_recorded(describe_task("task"), record["resumed"], allowed(record, TRAINED_FURTHER))
    assert_predicts(record, TRAINED_FURTHER)


@cases(is_task)
def test_a_task_opens_whole_and_has_a_report(version, name):
    stored = restored(version, name)["stored"]
    assert_as_recorded(describe_task("task"), stored)
    trials = [(step_name, trial) for step_name, step in stored["steps"].items() for trial in step["trials"]]
    with vega.ReportServer("task") as reports:
        assert reports.to_frame().select("step", "id").rows() == [(step, trial["id"]) for step, trial in trials]
        assert len(reports.all_records) == len(trials)
        assert len(reports.epochs_frame()) == sum(len(trial["losses"]) for _, trial in trials)
    assert stored["status"] in vega_command("status", "task")
    vega_command("report", "task")
    assert stored["status"] in Path("task/report.html").read_text().partition("<script")[0]


@cases(lambda name: is_task(name) and "killed" not in name)
def test_a_finished_task_predicts_the_same_and_a_resume_leaves_it_alone(version, name):
    record = restored(version, name)
    assert_predicts(record, SAME_WEIGHTS)
    resume(record)
    assert lines("epochs.log") == []
    assert_as_recorded(describe_task("task"), record["stored"])
    assert_predicts(record, SAME_WEIGHTS)


@pytest.mark.usefixtures("inline")
@cases(lambda name: "killed" in name and "budget" not in name)
def test_a_killed_task_resumes_to_the_same_end(version, name):
    record = restored(version, name)
    resume(record)
    assert_resumed_as_recorded(record)


@pytest.mark.slow
@cases(lambda name: name.startswith("budget"))
def test_a_killed_task_keeps_its_budget_and_the_counts_that_it_set(version, name):
    record = restored(version, name)
    spent = json.loads(vega_command("status", "task", "--json"))["seconds"]
    resume(record)
    assert_resumed_as_recorded(record)
    assert json.loads(vega_command("status", "task", "--json"))["seconds"] > spent


@pytest.mark.slow
@cases(lambda name: name.startswith("backup"))
def test_a_backup_is_restored_on_an_empty_disk_and_resumes(version, name):
    record = restored(version, name)
    assert not Path("task").exists()
    resume(record, overrides={"general.task.backup_base_path": "backups"})
    assert_resumed_as_recorded(record)
    assert_as_recorded(describe_task("backups/task"), record["resumed"], TRAINED_FURTHER)


@cases(lambda name: name.startswith("export"))
def test_an_export_predicts_the_same_from_each_of_its_files(version, name):
    record = restored(version, name)
    for file, recorded in record["predictions"].items():
        tolerance = allowed(record, INT8 if "int8" in file else SAME_WEIGHTS)
        assert_as_recorded(predictions(file, record["inputs"]), recorded, tolerance)


@cases(lambda name: name in ("crops", "regression"))
def test_a_stored_task_can_be_exported_and_the_export_predicts_the_same(version, name):
    record = restored(version, name)
    data = {"crops": "data/images", "regression": "data/flats.csv"}[name]
    last_step = list(record["stored"]["steps"])[-1]
    vega_command("export", "task", "--data", data, "-o", "export")
    recorded = record["predictions"][f"task/output/{last_step}"]
    assert_as_recorded(predictions("export", record["inputs"]), recorded, allowed(record, SAME_WEIGHTS))


@pytest.mark.parametrize(
    ("name", "file", "old", "new"),
    [
        ("classes-killed", "customers.csv", "north", "east"),
        ("regression", "flats.csv", "13.01.2023", "14.01.2023"),
        ("clicks", "clicks.txt", "\n1\t", "\n0\t"),
    ],
)
def test_a_stored_task_still_notices_one_changed_cell(name, file, old, new):
    record, table = restored(1, name), Path("data", file)
    table.write_bytes(table.read_bytes().replace(old.encode(), new.encode(), 1))
    with pytest.raises(vega.InputError, match="has changed since the step ran"):
        resume(record)


def test_a_stored_task_still_notices_a_changed_image():
    record = restored(1, "crops-killed")
    Path("data/images/red/0.png").write_bytes(Path("data/new-images/red0.png").read_bytes())
    with pytest.raises(vega.InputError, match="has changed since the step ran"):
        resume(record)


@pytest.mark.usefixtures("inline")
@pytest.mark.parametrize("ignored", [{"is_detection_trainer": True}, {"model_desc_file": "desc.json"}])
def test_a_key_that_the_first_release_ignored_may_be_removed_from_its_task(ignored):
    write("", train=digits(max_train_steps=1))
    first = run().best
    with vega.ReportServer.writing(TaskFolder(TASK.absolute())) as reports:
        basis = reports.store.step("train").basis
        basis["config"]["trainer"] |= ignored
        reports.store.update_step("train", basis=basis)
    assert run(resume=True).best == first
