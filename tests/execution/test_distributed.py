"""One trial on several ranks, with the real engines."""

import csv
import os
import subprocess
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    BIN,
    TASK,
    X,
    alive,
    digits,
    digits_search,
    lines,
    needs,
    one_trial,
    open_data,
    results,
    search,
    step_problems,
    trials,
    write,
)
from hosts import HOROVOD, addresses, assert_only_loopback, listeners, run_offline, two_hosts

import vega
from vega.datasets.loaders import make_loader
from vega.execution.ranks.faults import Fault, first_cause
from vega.execution.ranks.group import LAUNCHER
from vega.execution.ranks.identity import this_copy
from vega.trainer.distribution import Collectives, Distribution
from vega.trainer.engines.torch.parallel import GradientAverager
from vega.trainer.sharding import for_training

slow = pytest.mark.slow
NET = {"type": "SimpleCnn", "blocks": 0}  # without batch norm
SGD = {"type": "SGD", "params": {"lr": 0.05, "momentum": 0.9, "weight_decay": 1e-3}}
CODE = """
import psutil

@ClassFactory.register(ClassType.CALLBACK)
class Mischief(vega.Callback):
    def before_train(self, logs):
        if os.environ.get("MISCHIEF") == "setup" and self.trainer.rank == 1:
            raise ValueError("no such device")
        if Path("tasks").is_dir():
            log("ranks", self.trainer.rank, os.getpid(), os.environ.get("PREPARED"))
            log("commands", *(word for process in psutil.Process().parents() for word in process.cmdline()))

    def before_valid(self, logs):
        if os.environ.get("LONG_VALIDATION") and self.trainer.is_chief and once("validated"):
            for _ in range(int(os.environ["LONG_VALIDATION"])):
                time.sleep(0.5)
                time.sleep(0.5)  # at another place, as honest work would be

    def before_train_step(self, index, logs):
        plan = json.loads(os.environ.get("MISCHIEF", "{}").replace("setup", "{}"))
        due = index == 2 and len(self.trainer.vega_learner.state.history) == plan.get("epoch", 0)
        act = due and plan.get(str(self.trainer.rank))
        if act == "raise":
            raise ValueError("my own fault")
        if act == "enqueue":  # as under NCCL, where a collective returns at once and the host blocks somewhere else
            import torch
            torch.distributed.all_reduce(torch.ones(1), async_op=True)
        if act in ("sleep", "enqueue"):
            time.sleep(60)
        if act == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if act == "kill" and once("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
"""

FINAL = {"loss": "BalancedSoftmaxLoss", "average_weights": True, "calibrate": True, "layer_lr_ratio": 0.5}


def training(ranks=1, batch_size=32, step_type="TrainPipeStep", desc=NET, **settings):
    data = {"type": "Digits", "train": {"batch_size": batch_size // ranks, "drop_last": False, "train_portion": 0.2495}}
    data["train"]["transforms"] = [{"type": "RandomCrop", "padding": 1}]
    data["val"] = {"batch_size": 400}  # three batches, so that ranks get different numbers
    usual = {
        "epochs": 2,
        "seed": 3,
        "optimizer": SGD,
        "lr_scheduler": "OneCycleLR",
        "grad_clip": 1,
        "callbacks": "Mischief",
    }
    return digits(step_type, desc, data, **usual | settings)


def launch(*flags, task="t", prefix=(), launchers_ports=(), **environment):
    """Every run on one machine must keep to loopback, apart from the ports of someone else's launcher."""
    done = run_offline(*prefix, BIN / "vega-run", "pipeline.yml", "-t", task, *flags, env=os.environ | environment)
    assert done.listened, done.stdout + done.stderr
    assert_only_loopback(done.listened, launchers_ports)
    return done


def assert_equals_one_process(step="train", **settings):
    vega.ClassFactory.register_cls(vega.Callback, "trainer.callback", "Mischief")
    alone, _ = one_trial(training(**settings))
    theirs, ours = torch.load("here/workers/step/1/model_1.pth"), torch.load(TASK / f"output/{step}/model_1.pth")
    assert ours.keys() == theirs.keys()
    assert max((ours[name] - theirs[name]).abs().max() for name in ours) < 1e-5
    assert trials()[0]["performance"] == pytest.approx(alone.performance, abs=1e-4)


def succeeded(done):
    assert done.returncode == 0, done.stdout + done.stderr


@slow
def test_two_torch_ranks_equal_one_process_with_the_doubled_batch_though_one_validates_for_long():
    write(CODE, train=training(2, distributed={"world_size": 2, "timeout": 3}, grad_accumulation=2, **FINAL))
    succeeded(launch(VEGA_INIT_ENV="import os; os.environ['PREPARED'] = 'yes'", LONG_VALIDATION="6"))
    assert Path("validated").exists()
    assert sorted(line.split()[::2] for line in lines("ranks")) == [["0", "yes"], ["1", "yes"]]
    assert_equals_one_process(grad_accumulation=2, **FINAL)


@slow
def test_two_horovod_ranks_equal_it_too_in_a_folder_that_a_shell_would_misread(tmp_path, monkeypatch):
    needs(HOROVOD, "Horovod")
    (folder := tmp_path / 'it\'s $(touch ran); a "folder"').mkdir()
    monkeypatch.chdir(folder)
    write(CODE, {"devices_per_trainer": 2}, train=training(2, step_type="HorovodTrainStep"))
    succeeded(done := launch(SOME_PASSWORD="not for command lines"))
    assert "2 ranks (horovod)" in done.stdout
    assert "not for command lines" not in Path("commands").read_text()
    assert_equals_one_process()
    assert not Path("ran").exists()


@slow
@pytest.mark.lengthy
def test_a_two_by_two_mesh_equals_it_after_a_kill_and_its_checkpoint_loads_on_one_device():
    settings = {"max_train_steps": 11, "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "eps": 1e-3}}, **FINAL}
    write(CODE, train=training(4, mesh="b1:2;b2:2", **settings))
    succeeded(done := launch(MISCHIEF='{"3": "kill", "epoch": 1}', GLOO_SOCKET_IFNAME="eth0"))
    assert "rank 3 was killed by SIGKILL" in done.stdout
    assert_equals_one_process(**settings)
    ours, theirs = (torch.load(f"{task}/1/checkpoint.pth") for task in (TASK / "workers/train", "here/workers/step"))
    assert torch.allclose(*(state["optimizer"]["state"][0]["exp_avg"] for state in (ours, theirs)), atol=1e-5)


@slow
def test_horovod_trains_across_two_hosts_over_ssh_and_names_an_unreachable_one():
    needs(HOROVOD, "Horovod")
    cluster = {"master_ip": "10.77.0.1", "slaves": ["10.77.0.2"]}
    write(CODE, {"cluster": cluster}, train=training(2, distributed={"world_size": 2}))
    with two_hosts() as (first, second):
        second.let_in(first)

        def run(*flags):
            command = first.command(BIN / "vega-run", "pipeline.yml", *flags, cwd=Path.cwd())
            return subprocess.run(command, capture_output=True, text=True, timeout=200)

        with listeners(first.pid) as here, listeners(second.pid) as there:
            succeeded(run("-t", "t"))
        assert addresses(here) == {"10.77.0.1"}
        assert addresses(there, but_ports=[22]) <= {"10.77.0.2"}  # its rank listens too briefly to be seen every time
        assert [line.split()[0] for line in lines("ranks")] == ["0"]  # the other had no such folder to write in
        assert "snapshot" not in second.shell("find /tmp -xdev")
        assert "cannot use the host 10.77.0.9" in run("--set=general.cluster.slaves=[10.77.0.9]").stderr
        assert "not this machine" in run("--set=general.cluster.master_ip=10.77.0.8").stderr
        assert "which here means 127.0.0.1" in run("--set=general.cluster.master_ip=0.0.0.0").stderr
    assert_equals_one_process()


@slow
@pytest.mark.lengthy
def test_a_managed_platforms_launcher_gets_world_size_and_snapshot():
    needs(HOROVOD, "Horovod")
    rank = f'{BIN}/python -m vega.horovod.rank --cf_file "$2"'
    script = f'echo "$#" "$1" >arguments; exec {BIN}/horovodrun --gloo -np "$1" {rank}'
    Path("platform.sh").write_text(script)
    step = training(2, step_type="HorovodTrainStep", epochs=1, distributed={"world_size": 2})
    write(CODE, {"cluster": {"platform_launcher": "./platform.sh"}}, train=step)
    succeeded(run_offline("env", "DLS_TASK_NUMBER=2", BIN / "vega-run", "pipeline.yml"))  # it chooses where to listen
    assert (lines("arguments"), len(lines("ranks"))) == (["2 2"], 2)


@slow
def test_copies_started_by_torchrun_form_one_run():
    write(CODE, train=training(2))
    torchrun = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=10.77.0.1", "--master-port=29400", "--no-python"]
    succeeded(launch(prefix=torchrun, launchers_ports=[29400]))
    assert_equals_one_process()


SLURM = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_STEP_NODELIST": "10.77.0.1"}


def srun(second=""):
    both = f'SLURM_PROCID=1 {second} "$@" & SLURM_PROCID=0 "$@"; first=$?; wait $!; echo "statuses $first $?"'
    return ["sh", "-c", both, "sh"]


@slow
def test_a_copy_with_another_secret_is_given_no_work():
    write(CODE, train=training(2))
    secrets = {"VEGA_RUN_SECRET": "the first copy's secret", "VEGA_MEETING_SECONDS": "3"}
    other = "VEGA_RUN_SECRET=that-of-some-other-run VEGA_MEETING_SECONDS=100"
    done = run_offline(*srun(other), BIN / "vega-run", "pipeline.yml", env=os.environ | SLURM | secrets)
    assert "statuses 1 2" in done.stdout, done.stdout + done.stderr
    assert "copy 0 did not accept this copy's secret; give every copy the same VEGA_RUN_SECRET" in done.stderr
    assert not lines("ranks")


@slow
def test_copies_on_two_hosts_listen_at_their_own_addresses_and_need_a_secret_if_they_share_no_home():
    write(CODE, train=training(2, epochs=1))
    with two_hosts() as hosts, listeners(hosts[0].pid) as here, listeners(hosts[1].pid) as there:

        def copy(rank):
            variables = [f"RANK={rank}", "WORLD_SIZE=2", "MASTER_ADDR=host1", f"HOME={Path.cwd()}"]
            words = ["env", *variables, BIN / "vega-run", "pipeline.yml", "-t", "t"]
            return hosts[rank].command(*words, cwd=Path.cwd())

        hosts[1].shell('mkdir -p "$1"', Path.cwd())
        with subprocess.Popen(copy(0), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as driver:
            refused = subprocess.run(copy(1), capture_output=True, text=True, timeout=200)
            assert (refused.returncode, "the same VEGA_RUN_SECRET" in refused.stderr) == (2, True), refused.stderr
            (folder,) = Path().glob(".vega-nas-run-*")
            assert (folder.stat().st_mode & 0o777, (folder / "secret").stat().st_mode & 0o777) == (0o700, 0o600)
            # From here on, the second host sees what a shared home would show it.
            archive = subprocess.check_output(["tar", "c", folder])
            subprocess.run(hosts[1].command("tar", "x", cwd=Path.cwd()), input=archive, check=True)
            succeeded(subprocess.run(copy(1), capture_output=True, text=True, timeout=200))
            assert driver.wait(60) == 0, driver.stdout.read()
    assert (addresses(here), addresses(there)) == ({"10.77.0.1"}, {"10.77.0.2"})
    assert not folder.exists()


@slow
@pytest.mark.lengthy
def test_copies_started_by_slurm_all_end_with_the_failing_ranks_error():
    write(CODE, train=training(2))
    done = launch(prefix=srun(), MISCHIEF='{"1": "raise"}', **SLURM)
    assert "statuses 1 1" in done.stdout
    assert "rank 1: ValueError: my own fault" in done.stderr


@pytest.mark.parametrize(
    ("launcher", "mischief", "message"),
    [
        ("torch", '{"0": "sleep", "1": "raise"}', "rank 1: ValueError: my own fault"),
        pytest.param(
            "torch",
            '{"0": "raise", "1": "sleep"}',
            "rank 0: ValueError: my own fault",
            marks=[slow, pytest.mark.lengthy],
        ),
        pytest.param("torch", '{"0": "enqueue", "1": "sleep"}', "rank 1: it hung", marks=slow),
        pytest.param("mesh", '{"1": "sleep"}', "rank 1: it hung", marks=[slow, pytest.mark.lengthy]),
        pytest.param("torch", '{"1": "crash"}', "rank 1 was killed by SIGSEGV", marks=slow),
        pytest.param("horovod", '{"1": "raise"}', "rank 1: ValueError: my own fault", marks=slow),
        pytest.param("horovod", '{"0": "sleep"}', "rank 0: it hung", marks=[slow, pytest.mark.lengthy]),
    ],
)
def test_the_error_is_the_failing_ranks_own_and_no_rank_is_left(launcher, mischief, message):
    needs(launcher != "horovod" or HOROVOD, "Horovod")
    how = {"mesh": "1x2"} if launcher == "mesh" else {"launcher": launcher}
    write(CODE, train=training(2, distributed=how | {"world_size": 2, "timeout": 3}))
    done = launch(MISCHIEF=mischief)
    assert time.time() - Path("ranks").stat().st_mtime < 20
    assert (done.returncode, trials()[0]["error"][: len(message)]) == (1, message)
    assert "before_train_step" in trials()[0]["traceback"]
    assert not alive(line.split()[1] for line in lines("ranks"))


@slow
def test_a_killed_rank_changes_no_result_and_a_search_hands_on_to_ranks():
    rate = {"key": "trainer.optimizer.params.lr", "type": "FLOAT_EXP", "range": [0.01, 0.1]}
    desc = {"type": "ConvNet", "stages": 1, "dropout": 0.2}
    hpo = digits_search([rate], desc=desc, max_train_steps=5)
    write(
        CODE,
        {"devices_per_trainer": 2},
        hpo=hpo,
        train=training(2, desc=desc, use_amp="bf16")
        | {"evaluator": {"host_evaluator": {"metric": "auc", "evaluate_latency": False}}},
    )
    succeeded(done := launch(task="whole"))
    assert done.stdout.count("of 2 ranks") == 2
    succeeded(launch(MISCHIEF='{"1": "kill", "epoch": 1}'))
    assert (Path("killed").exists(), results()) == (True, results("tasks/whole"))
    assert trials(1)[0]["performance"]["test_auc"] > 0.6


@slow
@pytest.mark.lengthy
def test_a_sweep_over_device_counts_gives_scaling_and_ranks_are_forecast_and_keep_a_budget():
    step = training(distributed={"scale_epochs": True, "scale_batch_size": False}, epochs=1)
    step["pipe_step"] = {"type": "SweepPipeStep", "matrix": {"trainer.distributed.world_size": [1, 2]}}
    write(CODE, sweep=step)
    succeeded(launch())
    one, two = csv.DictReader((TASK / "output/sweep/sweep.csv").read_text().splitlines())
    speed_up = float(two["samples_per_second"]) / float(one["samples_per_second"])
    assert (float(one["scaling_efficiency"]), float(two["scaling_efficiency"])) == pytest.approx((1, speed_up / 2))
    assert [trial["epochs"] for trial in trials()] == [1, 2]
    write(CODE, train=training(2, distributed={"world_size": 2}, epochs=100_000, max_valid_steps=1))
    succeeded(done := launch("--budget=35s", task="short"))
    assert "lowered to fit" in done.stdout
    assert trials(0, "tasks/short")[0]["performance"]["test_accuracy"] > 0.6


@pytest.mark.parametrize("items", [21, 24, 3])
def test_ranks_take_equal_steps_and_validate_each_item_once(items):
    numbers = torch.arange(items * 2)
    dataset = type("Numbers", (torch.utils.data.TensorDataset,), {"splits": ("train", "test")})
    vega.ClassFactory.register_cls(lambda train: dataset(numbers[:, None] + 0.5 * train, numbers / 1), "dataset", "N")
    split = open_data({"type": "N", "batch_size": 5, "drop_last": False, "train_portion": 0.5}).train
    shares = [[batch[1].tolist() for batch in make_loader(split, training=True, share=(rank, 2))] for rank in (0, 1)]
    assert list(map(len, shares[0])) == list(map(len, shares[1])) == {21: [5, 5], 24: [5, 5, 2], 3: [1]}[items]
    assert not {n for batch in shares[0] for n in batch} & {n for batch in shares[1] for n in batch}
    scored = [
        n
        for rank in (0, 1)
        for _, targets in make_loader(split, training=False).sharded(rank, 2)
        for n in targets.tolist()
    ]
    assert sorted(scored) == split.parts[0].indices.tolist()


@pytest.mark.parametrize("use_amp", ["fp16", "bf16"])
def test_mixed_precision_learns_and_fp16_scales_its_loss(use_amp):
    ending, _ = one_trial(digits(desc="MLP", use_amp=use_amp, optimizer={"params": {"lr": 0.01}}))
    assert ending.performance["test_accuracy"] > 0.8
    assert ("scale" in torch.load("here/workers/step/1/checkpoint.pth")["scaler"]) == (use_amp == "fp16")


def test_impossible_requests_are_refused_before_launch(monkeypatch):
    def problem(**settings):
        return step_problems(digits(**settings), reads_data=True)

    assert "multiplies to 6, but the world size is 4" in problem(
        distributed={"world_size": 4, "mesh": {"a": 2, "b": 3}}
    )
    assert "one or two axes" in problem(mesh="b1:2;b2:2;b3:2")
    assert "only the launcher 'torch'" in problem(distributed="horovod", mesh="1x2")
    assert "cannot be divided among 3" in problem(distributed={"world_size": 3, "scale_batch_size": False})
    vega.ClassFactory.register_cls(lambda trial: 0, "trainer", "fit")
    assert "a function runs as one process" in step_problems(search(distributed=True))
    for host in ("-oProxyCommand=x", "a;b", "$(c)"):
        with pytest.raises(vega.ConfigError, match="is not a host's name"):
            vega.run({"general": {"cluster": {"master_ip": "a", "slaves": [host]}}, "pipeline": ["s"], "s": digits()})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert "asks for 3 ranks, but there are 2 GPUs" in problem(distributed={"world_size": 3})


def test_what_scales_with_the_ranks():
    assert [Distribution(world_size=4, scale_lr=way).lr_factor for way in ("none", "sqrt", "linear")] == [1, 2, 4]
    assert [Distribution(mesh=mesh).axes for mesh in ("b1:2; b2:4", {"x": 2, "y": 4}, "2x4", "b1:8")] == [
        (2, 4)
    ] * 3 + [(8, 1)]


def test_a_lost_connection_is_never_the_cause():
    echo, own = (
        Fault(0, "raised", "RuntimeError: [gloo] Connection closed by peer"),
        Fault(1, "raised", "KeyError: 'x'"),
    )
    assert first_cause([echo, Fault(0, "died", status=1), own]) == own
    assert first_cause([echo, Fault(0, "died", status=1), Fault(1, "died", status=139)]).rank == 1


def test_an_error_of_our_own_is_the_cause_even_if_it_names_an_engine():
    config_error = Fault(0, "refused", "this build of Horovod would listen at 10.0.0.1 instead of 127.0.0.1")
    assert first_cause([config_error, Fault(0, "died", status=1), Fault(LAUNCHER, "died", status=1)]) == config_error


def test_slurms_node_list_names_the_driver(monkeypatch):
    slurm = {
        "PROCID": "5",
        "STEP_NUM_TASKS": "8",
        "LOCALID": "1",
        "STEP_NODELIST": "gpu[03-04,09],x",
        "STEP_TASKS_PER_NODE": "4(x2)",
    }
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (this_copy().host, this_copy().rank, this_copy().local_size) == ("gpu03", 5, 4)
    monkeypatch.setenv("VEGA_ALONE", "1")
    assert this_copy() is None


def test_a_users_shuffled_loader_is_partitioned_though_ranks_have_their_own_generators():
    seen = []
    for rank in (0, 1):
        ranks = Collectives()
        ranks.rank, ranks.size = rank, 2
        torch.manual_seed(rank)
        seen += [
            n
            for batch in for_training(torch.utils.data.DataLoader(range(40), 5, True), ranks, 0)
            for n in batch.tolist()
        ]
    assert sorted(seen) == list(range(40))


def test_a_parameter_that_is_unfrozen_later_is_averaged_too():
    ranks, model = Collectives(), torch.nn.Linear(1, 1)
    ranks.size, model.weight.requires_grad = 2, False  # the other rank adds nothing, so a mean is half
    averager = GradientAverager(model, ranks, lambda: True)
    model.weight.requires_grad = True
    averager.follow(model)
    model(torch.ones(1)).backward()
    assert (model.weight.grad.item(), model.bias.grad.item()) == (0.5, 0.5)


@slow
def test_in_a_distributed_search_a_rank_that_fails_to_set_up_is_the_one_named():
    write(CODE, hpo=digits_search([X], trials=1, distributed={"world_size": 2}, callbacks="Mischief"))
    assert launch(MISCHIEF="setup").returncode == 1
    assert trials()[0]["error"].startswith("rank 1: ValueError: no such device")
