import math
import pickle
from pathlib import Path

import pytest
import torch
from helpers import TINY, digits, one_trial, performance
from sklearn import metrics as reference
from torch import nn

import vega
from vega import ClassFactory, ClassType
from vega.config.diagnostics import Diagnostics
from vega.config.general import GeneralSettings
from vega.config.node import Node
from vega.networks.bf16 import has_bf16
from vega.trainer import builtin_metrics
from vega.trainer.cache import Cache
from vega.trainer.callbacks import CallbackList
from vega.trainer.job import Job, JobContext, Role, StepSetup
from vega.trainer.learner import Learner
from vega.trainer.loop import fit
from vega.trainer.planning import plan_trial
from vega.trainer.state import Assignment
from vega.trainer.timing import Stopwatch
from vega.trainer.trial_config import Candidate, resolve

FOLDER = Path("workers/step/1")
register = ClassFactory.register_cls


def weights(folder="here"):
    return torch.load(folder / FOLDER / "model_1.pth", weights_only=True)


def watched(hook, read, section, **options):
    """Train, and return what `read(trainer, logs)` gave at each call of a hook."""
    seen = []
    watcher = type("Watch", (vega.Callback,), {hook: lambda self, *args: seen.append(read(self.trainer, args[-1]))})
    register(watcher, ClassType.CALLBACK)
    performance(section | {"trainer": section["trainer"] | {"callbacks": "Watch"}}, **options)
    return seen


def rates(epochs=2, **scheduler):
    section = digits(
        epochs=epochs,
        max_train_steps=2,
        with_valid=False,
        lr_scheduler=scheduler,
        optimizer={"type": "SGD", "params": {"lr": 1e-2}},
    )
    return [rate * 100 for rate in watched("after_train_step", lambda trainer, logs: logs["lr"], section)]


def test_it_learns_and_the_saved_weights_give_the_recorded_test_score():
    found = performance(digits(epochs=3, optimizer={"params": {"lr": 0.01}}))
    assert found["accuracy"] == found["accuracy_top1"] > 0.9
    assert (found["parameters"], found["params"], found["macs"], found["flops"]) == (2614, 2.614, 4874, 4874e-9)
    again = performance(digits(), role=Role.EVALUATE, weights=Path("here") / FOLDER / "model_1.pth", folder="other")
    assert (again["accuracy"], again["test_accuracy"]) == (found["accuracy"], found["test_accuracy"])


def test_a_search_never_scores_the_test_split_even_with_an_evaluator():
    section = digits(max_train_steps=2) | {"evaluator": {"host_evaluator": {"metric": "auc"}}}
    found = performance(section, role=Role.SEARCH)
    assert found["latency"] > 0 < found["auc"]
    assert not any(name.startswith("test_") for name in found)
    assert "test_auc" in performance(section)


def test_the_best_epoch_gives_metrics_and_weights():
    section = digits(epochs=3, max_train_steps=10, perfs_cmp_key="loss", perfs_cmp_mode="MAX")
    ending, epochs = one_trial(section)
    assert ending.performance["loss"] == epochs[0]["loss"] > epochs[2]["loss"]
    performance(digits(epochs=1, max_train_steps=10), folder="one")
    torch.testing.assert_close(weights(), weights("one"), rtol=0, atol=0)


def test_valid_interval_step_limits_and_refit():
    _, epochs = one_trial(digits(epochs=5, max_train_steps=1, valid_interval=3))
    assert [epoch for epoch, found in epochs.items() if "accuracy" in found] == [0, 3, 4]
    limited = digits(dataset={"type": "Digits", "batch_size": 10}, max_train_steps=3, max_valid_steps=2)
    assert watched("before_epoch", lambda trainer, logs: logs, limited) == [
        {"train_num_batches": 3, "valid_num_batches": 2}
    ]
    assert watched(
        "before_train", lambda trainer, logs: len(trainer.train_loader), digits(refit=True, max_train_steps=1)
    ) == [44]


@pytest.mark.parametrize(
    "name", sorted(set(ClassFactory.names(ClassType.OPTIMIZER)) - {"SparseAdam", "Muon", "TimmOptimizer"})
)
def test_any_torch_optimizer_lowers_the_loss(name):
    """Those left out accept only sparse gradients or only matrices, or need timm."""
    params = {"LBFGS": {"max_iter": 2, "lr": 0.1}, "Adadelta": {"lr": 1}}.get(name, {"lr": 0.01})
    _, epochs = one_trial(digits(epochs=2, max_train_steps=8, optimizer={"type": name, "params": params}))
    assert epochs[1]["train_loss"] < epochs[0]["train_loss"]


def test_schedules_have_ordinary_timing_and_fit_the_training():
    assert rates(type="StepLR", params={"step_size": 1.0, "gamma": 0.5}) == pytest.approx([1, 1, 0.5, 0.5])
    assert rates(type="CosineAnnealingLR", by_epoch=False) == pytest.approx(
        [(1 + math.cos(math.pi * n / 4)) / 2 for n in range(4)]
    )
    cycle = rates(5, type="OneCycleLR")
    assert (max(cycle), cycle[-1]) == pytest.approx((1, 0), abs=1e-4)
    assert rates(type="MultiStepLR", params={"milestones": ["1"]}) == pytest.approx([1, 1, 0.1, 0.1])


@pytest.mark.parametrize(
    ("kind", "start"), [("linear", [0.25, 0.625]), ("constant", [0.25, 0.25]), ("exp", [0.25, 0.5])]
)
def test_warm_up(kind, start):
    after = {"type": "ExponentialLR", "by_epoch": False, "params": {"gamma": 0.5}}
    params = {"warmup_type": kind, "warmup_iters": 2, "warmup_ratio": 0.25, "after_scheduler_config": after}
    assert rates(type="WarmupScheduler", params=params) == pytest.approx([*start, 1, 0.5])


def test_a_plateau_watches_validation():
    scheduler = {"type": "ReduceLROnPlateau", "params": {"patience": 0, "threshold": 0.9}}
    seen = watched(
        "after_train_step",
        lambda trainer, logs: logs["lr"],
        digits(epochs=3, max_train_steps=1, lr_scheduler=scheduler),
    )
    assert seen == pytest.approx([1e-3, 1e-3, 1e-4])


@pytest.fixture
def linear():
    register(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), ClassType.NETWORK, "Linear")


SGD = {"type": "SGD", "params": {"lr": 0.1}}


@pytest.mark.usefixtures("linear")
def test_accumulation_equals_the_larger_batch():
    for name, size, group in (("large", 32, 1), ("small", 8, 4)):
        dataset = {"type": "Digits", "batch_size": size}
        performance(
            digits(desc="Linear", dataset=dataset, optimizer=SGD, grad_accumulation=group, max_train_steps=3 * group),
            folder=name,
        )
    torch.testing.assert_close(weights("small"), weights("large"))


@pytest.mark.usefixtures("linear")
def test_clipping_bounds_the_step():
    performance(digits(desc="Linear", with_train=False), folder="before")
    performance(digits(desc="Linear", optimizer=SGD, grad_clip=0.01, max_train_steps=1))
    step = torch.cat([(weights()[name] - start).flatten() for name, start in weights("before").items()])
    assert step.norm().item() == pytest.approx(0.1 * 0.01, rel=1e-2)


def test_loss_options():
    def loss_of(**params):
        return watched(
            "before_train", lambda trainer, logs: trainer.loss, digits(max_train_steps=1, loss={"params": params})
        )[0]

    assert loss_of(label_smoothing="0.2").label_smoothing == 0.2
    assert loss_of(weight=list(range(10))).weight.tolist() == list(range(10))
    balanced = loss_of(weight="balanced").weight
    assert balanced[8] > 1 > balanced[3]  # there are fewest eights, and most threes


def test_mixup_blends_inputs_and_losses():
    calls = []

    @ClassFactory.register(ClassType.LOSS)
    def recorded(output, target):
        calls.append((output, target))
        return nn.functional.cross_entropy(output, target)

    (mixed,) = watched(
        "after_train_step", lambda trainer, logs: logs["loss"], digits(mixup=5, max_train_steps=1, loss="recorded")
    )
    assert torch.equal(calls[1][1], calls[0][1].roll(1))
    low, high = sorted(nn.functional.cross_entropy(*call) for call in calls[:2])
    assert low < mixed < high
    assert performance(digits(max_train_steps=1))["loss"] != performance(digits(max_train_steps=1, mixup=5))["loss"]


def test_mixed_precision():
    def output_type(use_amp):
        return watched(
            "after_train_step",
            lambda t, logs: logs["train_batch_output"].dtype,
            digits(max_train_steps=1, use_amp=use_amp),
        )

    native = has_bf16(torch.device("cpu"))
    assert (output_type(True), output_type(False)) == ([torch.bfloat16], [torch.float32])
    assert output_type("auto") == [torch.bfloat16 if native else torch.float32]


def test_the_fast_path_is_the_default_and_yields_to_a_model_that_cannot_take_it():
    class Viewer(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs, self.fc = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Conv2d(2, 2, 3)), nn.Linear(32, 10)

        def forward(self, images):
            return self.fc(self.convs(images).view(len(images), -1))

    def facts(trainer, logs):
        conv = [module for module in trainer.model.modules() if isinstance(module, nn.Conv2d)][-1]
        return conv.weight.is_contiguous(memory_format=torch.channels_last), trainer.optimizer.defaults["fused"]

    register(Viewer, ClassType.NETWORK)
    assert watched("after_train", facts, digits(desc=TINY | {"depths": 2}, max_train_steps=1)) == [(True, True)]
    assert watched("after_train", facts, digits(desc="Viewer", max_train_steps=1)) == [(False, True)]


def test_hooks_run_in_order_and_by_priority():
    calls = []
    hooks = """init_trainer before_train before_epoch before_train_step after_train_step before_valid before_valid_step
        after_valid_step after_valid after_epoch after_train""".split()  # noqa: SIM905
    for name, priority in (("Late", 300), ("Early", 5)):
        methods = {hook: lambda self, *a, hook=hook: calls.append((hook, self.priority)) for hook in hooks}
        register(type(name, (vega.Callback,), methods | {"priority": priority}), ClassType.CALLBACK)
    performance(digits(max_train_steps=1, callbacks=["Late", "Early"]))
    assert calls == [(hook, priority) for hook in hooks for priority in (5, 300)]


def test_a_callback_can_replace_the_step_and_the_optimizer():
    @ClassFactory.register(ClassType.CALLBACK)
    class Idle(vega.Callback):
        def before_train(self, logs=None):
            self.trainer.optimizer = torch.optim.SGD(self.trainer.model.parameters(), lr=7)

        def train_step(self, batch):
            self.trainer.optimizer.step()
            return {"loss": self.trainer.lr_scheduler.get_last_lr()[0]}

    assert performance(digits(max_train_steps=2, callbacks="Idle"))["train_loss"] == 7


class Pairs(torch.utils.data.Dataset):
    def __init__(self, as_dict=False):
        self.as_dict, self.values = as_dict, torch.randn(200, 2, 3)

    def __len__(self):
        return 200

    def __getitem__(self, index):
        left, right = self.values[index]
        target = (left.sum() - right.sum()).item()
        return {"pair": [left, right], "target": target} if self.as_dict else ([left, right], target)


class TwoInputs(nn.Module):
    def __init__(self, recurrent: bool = False):
        super().__init__()
        self.fc, self.rnn = nn.Linear(6, 1), nn.GRU(1, 1) if recurrent else None

    def forward(self, pair):
        return self.fc(torch.cat(pair, 1))


@pytest.mark.parametrize("as_dict", [False, True])
def test_regression_on_a_list_of_tensors_is_trained_and_counted(as_dict):
    register(Pairs, ClassType.DATASET), register(TwoInputs, ClassType.NETWORK)
    dataset = {"type": "Pairs", "as_dict": as_dict, "batch_size": 8}
    found = performance(
        digits(desc="TwoInputs", dataset=dataset, epochs=3, optimizer=SGD, loss="MSELoss", metric=["mse", "r2score"])
    )
    assert found["test_r2score"] > 0.99
    assert (found["macs"], found["mse"]) == (7, pytest.approx(found["loss"]))


def test_a_cost_that_cannot_be_measured_is_unavailable_not_zero():
    register(Pairs, ClassType.DATASET), register(TwoInputs, ClassType.NETWORK)
    section = digits(desc={"type": "TwoInputs", "recurrent": True}, dataset="Pairs", loss="MSELoss", metric="mse")
    ending, _ = one_trial(section)
    assert (ending.performance["macs"], ending.performance["flops"]) == (None, None)
    assert "GRU" in ending.notes["macs"]
    assert "the MACs are an objective" in one_trial(section, objectives={"flops": "min"})[0].error


def test_divergence_fails_the_trial():
    ending, _ = one_trial(digits(epochs=9, optimizer={"type": "SGD", "params": {"lr": 1e30}}))
    assert "loss is nan in epoch 1" in ending.error


@pytest.mark.parametrize("classes", [2, 4])
def test_metrics_agree_with_scikit_learn(classes):
    torch.manual_seed(0)
    scores, labels = torch.randn(50, classes), torch.randint(classes, (50,))
    chances = scores.double().softmax(1)

    def value(metric):
        for part in zip(scores.split(16), labels.split(16), strict=True):
            metric(*part)
        return metric.summary()

    assert value(builtin_metrics.Accuracy([1])) == {"accuracy": reference.accuracy_score(labels, scores.argmax(1))}
    assert value(builtin_metrics.Accuracy())["accuracy_top5"] == 1
    assert value(builtin_metrics.Auc()) == pytest.approx(
        reference.roc_auc_score(labels, chances[:, 1] if classes == 2 else chances, multi_class="ovr")
    )
    assert value(builtin_metrics.SklearnMetrics("log_loss")) == pytest.approx(reference.log_loss(labels, chances))


class Crash(BaseException):
    pass


@pytest.mark.parametrize(
    "scheduler",
    [
        {"type": "OneCycleLR"},
        {"type": "ReduceLROnPlateau", "params": {"patience": 0, "threshold": 0.5}},
        {"type": "WarmupScheduler", "params": {"warmup_iters": 12, "after_scheduler_config": "CosineAnnealingLR"}},
    ],
)
@pytest.mark.parametrize("crash_at", [0, 1, 3])
def test_a_trial_continues_bit_for_bit(scheduler, crash_at):
    """The crash falls between checkpoint and report, so the driver lacks an epoch that the checkpoint has."""
    dataset = {"type": "Digits", "train": {"transforms": [{"type": "RandomAffine", "degrees": 20}]}}
    section = digits(
        desc=TINY | {"dropout": 0.3}, dataset=dataset, epochs=4, max_train_steps=5, mixup=0.4, lr_scheduler=scheduler
    )
    unbroken, all_epochs = one_trial(section, folder="unbroken")

    def crash(epoch):
        if epoch == crash_at:
            raise Crash

    with pytest.raises(Crash):
        one_trial(section, on_epoch=crash)
    history = {epoch: all_epochs[epoch] for epoch in range(crash_at)}
    resumed, epochs = one_trial(section, attempt=2, history=history)
    assert (resumed, history | epochs, min(epochs)) == (unbroken, all_epochs, crash_at)
    torch.testing.assert_close(weights(), weights("unbroken"), rtol=0, atol=0)


@pytest.mark.parametrize("steps_it", [True, False])
def test_a_subclass_with_its_own_loop_follows_the_schedule_across_a_pause(steps_it):
    seen = []

    @ClassFactory.register(ClassType.TRAINER)
    class Own(vega.Trainer):
        def build(self):
            self.optimizer = torch.optim.SGD(self.model.parameters(), 1)
            self.lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 1, total_steps=10)

        def _train_epoch(self):
            for _ in range(2):
                self.optimizer.step()
                seen.append(self.optimizer.param_groups[0]["lr"] * 100)
                if steps_it:
                    self.lr_scheduler.step()

    _, history = one_trial(digits(type="Own", epochs=5), pause_at=2)
    one_trial(digits(type="Own", epochs=5), attempt=2, history=history)
    assert seen == pytest.approx([100 * rate for rate in rates(5, type="OneCycleLR")])


@pytest.mark.parametrize(("keep", "extra"), [(1, []), (2, ["checkpoint_18.pth", "checkpoint_19.pth"])])
def test_disk_use_does_not_grow_with_epochs(keep, extra):
    performance(digits(epochs=20, max_train_steps=1, keep_checkpoint_max=keep))
    assert sorted(path.name for path in ("here" / FOLDER).iterdir()) == [
        "checkpoint.pth",
        *extra,
        "model_1.pth",
        "test_items_1.json",
    ]
    assert {"epoch", "weight", "optimizer", "lr_scheduler"} <= torch.load("here" / FOLDER / "checkpoint.pth").keys()


def test_state_that_could_not_be_resumed_is_refused_at_once():
    register(type("Odd", (vega.Callback,), {"state_dict": lambda self: {"path": Path()}}), ClassType.CALLBACK)
    assert "callbacks.path holds a PosixPath" in one_trial(digits(max_train_steps=1, callbacks="Odd"))[0].error


def test_a_clone_keeps_its_own_class_weights():
    def weights_of(first):
        return {"trainer.loss.params.weight": [first] + [1.0] * 9}

    section = digits(epochs=2, max_train_steps=1)
    watched("before_epoch", lambda trainer, logs: None, section, hps=weights_of(2.0), pause_at=1)
    job = {"hps": weights_of(3.0), "attempt": 2}
    assert watched("before_epoch", lambda trainer, logs: trainer.loss.weight[0].item(), section, **job) == [3]


def test_a_plateau_without_a_loss_keeps_the_rate_while_accuracy_rises():
    class Rising(vega.Trainer):
        def _valid_epoch(self):
            return {"accuracy": 0.1 * (len(self.vega_learner.state.history) + 1)}

    register(Rising, ClassType.TRAINER)
    scheduler = {"type": "ReduceLROnPlateau", "params": {"patience": 0}}
    section = digits(type="Rising", epochs=3, max_train_steps=1, lr_scheduler=scheduler)
    assert watched("after_epoch", lambda trainer, logs: trainer.optimizer.param_groups[0]["lr"], section) == [1e-3] * 3


@pytest.mark.parametrize("hook", ["after_epoch", "after_train"])
def test_the_summary_always_has_vegas_keys(hook):
    keys = {"loss_avg", "best_changed", *(f"{a}_{b}_perfs" for a in ("cur", "best") for b in ("train", "valid"))}
    section = digits(epochs=3, max_train_steps=1, valid_interval=2)
    assert all(found == keys for found in watched(hook, lambda trainer, logs: set(logs["summary_perfs"]), section))


def test_fit_trains_a_learner_without_a_trainer(tmp_path):
    section = Node.of(digits(epochs=2, max_train_steps=4))
    plan = plan_trial(resolve(section, Candidate(), Role.TRAIN), Diagnostics())
    general, reports = GeneralSettings(device_category="CPU"), []
    setup = StepSetup(name="step", role=Role.TRAIN, section=section, general=general, objectives={}, folder=None)
    context = JobContext(setup, Job(trial=1, seed=5), reports.append, Cache(), Stopwatch(), scratch=tmp_path)
    learner = Learner(Assignment(context, plan, 5, 2), CallbackList())
    learner.build()
    fit(learner.state, learner, learner.loaders, learner.callbacks)
    assert (
        learner.state.history == {report.epoch: report.metrics for report in reports} == one_trial(section.plain())[1]
    )


def test_a_trainer_is_an_instance_of_its_class_outside_a_job():
    class Own(vega.Trainer):
        pass

    assert isinstance(Own(), Own)
    assert isinstance(vega.get_trainer(), vega.Trainer)
    assert not isinstance(vega.Trainer(), Own)


def test_a_trainer_outside_a_job_can_be_pickled():
    trainer = vega.Trainer(id=7)
    trainer.epochs, trainer.note = 3, "kept"
    copied = pickle.loads(pickle.dumps(trainer))
    assert (copied.id, copied.config.epochs, copied.note) == (7, 3, "kept")
    assert isinstance(copied, vega.Trainer)


def test_a_subclass_may_hand_its_own_attribute_to_the_constructor_and_delete_one():
    @ClassFactory.register(ClassType.TRAINER)
    class Bringing(vega.Trainer):
        def __init__(self):
            self.model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
            super().__init__(model=self.model)

        def build(self):
            super().build()
            del self.optimizer
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.25)

    assert performance(digits(type="Bringing", max_train_steps=1))["parameters"] == 650


def test_a_property_that_the_engine_would_not_see_is_refused():
    with pytest.raises(TypeError, match=r"Lazy\.train_loader cannot be a property"):
        type("Lazy", (vega.Trainer,), {"train_loader": property(lambda self: [], lambda self, loader: None)})


def test_a_subclass_may_name_attributes_before_the_constructor_runs():
    @ClassFactory.register(ClassType.TRAINER)
    class Declaring(vega.Trainer):
        model = optimizer = None

        def __init__(self, **kwargs):
            self.loss = None
            super().__init__(**kwargs)

        def build(self):
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.25)

    section = digits(type="Declaring", max_train_steps=1)
    assert watched("after_train_step", lambda trainer, logs: logs["lr"], section) == [0.25]


def test_a_regression_with_several_outputs_is_distilled_by_squared_error():
    """A softmax would see no difference between outputs that are all too low by the same amount."""

    class Points(torch.utils.data.TensorDataset):
        def __init__(self):
            super().__init__(torch.randn(40, 3), torch.randn(40, 2))

    class Constant(nn.Linear):
        def __init__(self, value: float):
            super().__init__(3, 2)
            nn.init.zeros_(self.weight), nn.init.constant_(self.bias, value)

    register(Points, ClassType.DATASET), register(Constant, ClassType.NETWORK)
    common = {"dataset": "Points", "loss": "MSELoss", "metric": "mse", "max_train_steps": 1}
    performance(digits(desc={"type": "Constant", "value": 3}, with_train=False, **common), folder="teacher")
    folder = "teacher" / FOLDER
    (folder / "desc_1.json").write_text('{"type": "Constant", "value": 3}')
    taught = digits(desc={"type": "Constant", "value": 0}, distill={"teacher": str(folder), "weight": 1}, **common)
    assert performance(taught)["train_loss"] == pytest.approx(9)
