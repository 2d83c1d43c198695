import io
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from helpers import TASK, X, digits, digits_search, lines, problems, run, search, vega_run, write

import vega
from vega.config.diagnostics import Diagnostics
from vega.config.general import GeneralSettings, WorkerSettings
from vega.config.node import Node
from vega.execution import resources, snapshot
from vega.execution.placement import place
from vega.pipeline.check import check_steps
from vega.pipeline.load import load_pipeline
from vega.pipeline.options import Options
from vega.pipeline.run import step_context
from vega.trainer.job import Role, StepSetup

LISTED = """LOCAL_RANK PYTHONPATH LD_LIBRARY_PATH PWD PATH DLS_JOB_ID DLS_TASK_NUMBER RANK_TABLE_FILE RANK_SIZE RANK_ID
    DEVICE_ID NPU-VISIBLE-DEVICES NPU_VISIBLE_DEVICES ASCEND_OPP_PATH DEVICE_CATEGORY BACKEND_TYPE
    VEGA_INIT_ENV""".split()  # noqa: SIM905


def test_the_snapshot_is_private_scratch_with_the_listed_variables_only(monkeypatch):
    for name in [*LISTED, "MINE", "SECRET_KEY"]:
        monkeypatch.setenv(name, f"value of {name}")
    general = GeneralSettings(worker=WorkerSettings(env=["MINE", "UNSET"]))
    setup = StepSetup(
        name="s", role=Role.SEARCH, section=Node.of({"a": 1}), general=general, objectives={}, folder=None
    )
    with snapshot.written(Path("temp/snapshot"), snapshot.packed(snapshot.take(setup, []))) as path:
        assert path.stat().st_mode & 0o777 == 0o600
        assert b"SECRET_KEY" not in path.read_bytes()
        assert sorted(snapshot.read(path).environment) == sorted([*LISTED, "MINE"])
        assert snapshot.read(path).setup == setup
        path.write_bytes(path.read_bytes().replace(vega.__version__.encode(), b"0.0.0", 1))
        with pytest.raises(vega.RunFailed, match=r"the driver runs vega-nas 0\.0\.0"):
            snapshot.read(path)
    assert not path.exists()


def test_a_workers_own_rank_device_and_paths_are_never_overwritten():
    own = dict.fromkeys(["RANK_ID", "LOCAL_RANK", "DEVICE_ID", "PATH", "CUDA_VISIBLE_DEVICES"], "own")
    environment = own | {"BACKEND_TYPE": "own"}
    snapshot.apply_environment(dict.fromkeys([*environment, "RANK_SIZE"], "driver"), environment)
    assert environment == own | {"BACKEND_TYPE": "driver", "RANK_SIZE": "driver"}


def test_cores_are_split_among_workers(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(resources, "usable_cores", lambda: 2)

    def threads(workers, most=None):
        return [slot.threads for slot in resources.share_machine(workers, most, use_gpus=False)]

    assert [threads(1), threads(None), threads(None, most=1), threads(3)] == [[2], [1, 1], [2], [1, 1, 1]]


def test_apples_gpu_gets_one_worker_unless_more_are_asked_for():
    (alone,), shared = resources.share_mps(None, 8), resources.share_mps(3, 2)
    assert alone.environment()["PYTORCH_ENABLE_MPS_FALLBACK"] == "1"
    assert resources.describe_slots(shared).startswith("2 workers on MPS")
    assert "PYTORCH_ENABLE_MPS_FALLBACK" not in resources.share_machine(1, 1, use_gpus=False)[0].environment()


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has the device")
def test_apples_gpu_is_refused_where_there_is_none():
    write(general={"device_category": "MPS"}, train=digits())
    assert any("finds no MPS device" in problem for problem in problems(reads_data=True))


MEET = """
@trainer
def fit(trial):
    log("started", os.environ["CUDA_VISIBLE_DEVICES"], os.getpid(), "torch" in sys.modules)
    while len(Path("started").read_text().splitlines()) < TOGETHER:
        time.sleep(0.01)
    return 1
"""


@pytest.mark.parametrize(("flags", "devices"), [([], ["4", "5", "6"]), (["--workers=4"], ["4", "4", "5", "6"])])
def test_warm_workers_take_the_gpus_in_turn(flags, devices, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    write(f"TOGETHER = {len(devices)}" + MEET, general={"parallel_search": True}, hpo=search(6, timeout=60))
    assert f"6 trials on {len(devices)} workers with access to GPU 4, 5, 6" in vega_run(*flags).stdout
    workers = sorted(set(lines("started")))
    assert [worker.split()[0] for worker in workers] == devices
    assert all(worker.endswith("False") for worker in workers)


def test_more_devices_than_a_trial_can_have_are_refused_at_the_key_that_asks(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    write("@trainer\ndef fit(trial): return 1", {"devices_per_trainer": 3}, hpo=search(6))
    assert "general.devices_per_trainer: needs the built-in trainer" in problems()[0]
    diagnostics, options = Diagnostics(), Options()
    pipeline = load_pipeline(write("", {"devices_per_trainer": 3}, hpo=digits_search([X], 6)), options, diagnostics)
    (step,) = check_steps(pipeline, diagnostics, reads_data=False)
    with vega.ReportServer.writing(None) as reports:
        context = step_context(pipeline, step, 0, reports)
        assert place(step.component._step_plan(context, {}), 6).description.startswith("1 group of 3 ranks (torch)")
    write("", {"devices_per_trainer": 4}, train=digits())
    assert "general.devices_per_trainer: asks for 4 ranks, but there are 3 GPUs" in problems(reads_data=True)[0]


@pytest.mark.parametrize("distributed", [False, {"world_size": 2}])
def test_the_log_names_no_gpu_that_torch_cannot_use(distributed, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "94,95")
    diagnostics = Diagnostics()
    pipeline = load_pipeline(write("", hpo=digits_search([X], 6, distributed=distributed)), Options(), diagnostics)
    (step,) = check_steps(pipeline, diagnostics, reads_data=False)
    with vega.ReportServer.writing(None) as reports:
        step_plan = step.component._step_plan(step_context(pipeline, step, 0, reports), {})
        assert "on the CPU" in place(step_plan, 6).description


def test_nothing_leaks_from_one_trial_into_the_next():
    code = """
    @trainer
    def fit(trial, notes: list):
        log(Path.cwd() / "seen", notes, trial.config.trainer.notes)
        notes.append(1), trial.config.trainer.notes.append(1), trial.hps.clear(), os.chdir(trial.dir)
        return 1
    """
    write(code, hpo=search(2, notes=[]))
    assert all(trial.hps for trial in run().trials)
    assert lines("seen") == ["[] []"] * 2
    assert not (TASK / "temp").exists()


def test_torch_is_seeded_even_for_the_trial_that_first_imports_it():
    write("@trainer\ndef fit(trial):\n import torch\n return torch.rand(1)", hpo=search(2, seed=4))
    first, second = run().trials
    assert first.performance == second.performance


def test_a_worker_is_replaced_after_a_cuda_error_but_not_after_another():
    code = """
    @trainer
    def fit(trial):
        log("pids", os.getpid())
        if trial.id < 3:
            raise RuntimeError("CUDA error: device-side assert triggered" if trial.id == 2 else "plain")
        return 1
    """
    write(code)
    run()
    first, second, third = lines("pids")
    assert first == second != third


def test_a_file_that_a_plugin_leaves_open_is_written_in_driver_and_worker():
    code = """
    class Log:
        file = open("left-open", "a")
        print("imported", file=file)

    @trainer
    def fit(trial):
        return {"loss": 0}
    """
    write(code)
    assert vega_run().returncode == 0
    assert lines("left-open") == ["imported"] * 2


def test_optimizers_import_no_compiler_in_our_processes_and_step_as_torchs_own():
    program = """
import sys, torch
for kind in (torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop):
    optimizer = kind([weight := torch.nn.Parameter(torch.ones(2))], lr=0.1)
    optimizer.load_state_dict(optimizer.state_dict())
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.step(lambda: weight.square().sum().backward())
    print(weight.tolist(), torch.is_grad_enabled())
"""
    start = "from vega.quick_start import speed_up_process; speed_up_process()"
    hurried = f"{start}{program}assert 'torch._dynamo' not in sys.modules"
    with redirect_stdout(io.StringIO()) as unhurried:
        exec(program, {})
    assert subprocess.check_output([sys.executable, "-c", hurried], text=True) == unhurried.getvalue()
