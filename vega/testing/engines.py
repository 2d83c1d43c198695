"""The contract suite for training engines, which tests single steps without the loop over epochs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from itertools import islice

import pytest
import torch

from vega.config.diagnostics import raising
from vega.config.general import GeneralSettings
from vega.config.node import Node
from vega.trainer.batches import batch_length, main_output, split_batch
from vega.trainer.cache import Cache
from vega.trainer.engine import Engine
from vega.trainer.job import Job, JobContext, Role, StepSetup
from vega.trainer.learner import open_trial_data
from vega.trainer.planning import plan_trial
from vega.trainer.spec import TrainingSpec
from vega.trainer.timing import Stopwatch
from vega.trainer.trial_config import Candidate, resolve


class EngineContract:
    """The tests that an engine must pass. Set `trainer` to the keys that choose it, and maybe `desc` and `dataset`."""

    trainer: Mapping[str, object] = {}
    desc: Mapping[str, object] = {"type": "MLP", "widths": 16}
    dataset: Mapping[str, object] = {"type": "Digits"}

    @contextmanager
    def engine(self, seed: int = 1, **keys: object) -> Iterator[Engine]:
        """Yield an engine that has built its model, loss and optimizer. `keys` go into its trainer section."""
        trainer = {"optimizer": {"type": "Adam", "params": {"lr": 0.01}}, **self.trainer, **keys}
        section = Node.of({"dataset": self.dataset, "model": {"model_desc": self.desc}, "trainer": trainer})
        with raising() as diagnostics:
            plan = plan_trial(resolve(section, Candidate(), Role.TRAIN), diagnostics)
        assert isinstance(plan, TrainingSpec)
        general = GeneralSettings(device_category="CPU")
        setup = StepSetup(name="step", role=Role.TRAIN, section=section, general=general, objectives={}, folder=None)
        context = JobContext(setup, Job(trial=1, seed=seed), lambda message: False, Cache(), Stopwatch())
        with plan.running(context):
            engine = plan.new_engine(open_trial_data(plan, context, seed), context)
            engine.build_model()
            engine.loss, engine.optimizer = engine.new_loss(), engine.new_optimizer()
            yield engine

    def train(self, engine: Engine, steps: int) -> list[float]:
        """Take steps on the first batches of the training split, and return their losses."""
        engine.begin_epoch(0)
        engine.set_training(True)
        batches = islice(engine.data.loader(engine.data.splits.train), steps)
        return [float(engine.train_step(engine.make_batch(batch))["loss"]) for batch in batches]

    def test_its_steps_lower_the_loss(self) -> None:
        with self.engine() as engine:
            first = self.train(engine, 5)[0]
            assert self.train(engine, 1)[0] < first

    def test_it_only_accumulates_until_a_step_is_due(self) -> None:
        with self.engine() as engine:
            engine.accumulating, engine.step_due = 2, False
            first = self.train(engine, 1)
            engine.step_due = True
            assert self.train(engine, 1) == first, "the weights must not move before a step is due"
            assert self.train(engine, 1) != first

    def test_evaluation_changes_no_weight_and_gives_torchs_tensors(self) -> None:
        with self.engine() as engine, torch.no_grad():
            before, batch = deepcopy(engine.weights.state_dict()), engine.make_batch(engine.data.sample)
            engine.set_training(False)
            output = engine.valid_step(batch)["valid_batch_output"]
            assert len(main_output(engine.to_torch(output))) == batch_length(engine.data.sample)
            assert float(engine.valid_loss(output, split_batch(batch)[1])) > 0
            torch.testing.assert_close(engine.weights.state_dict(), before, rtol=0, atol=0)

    def test_another_engine_goes_on_from_its_state(self) -> None:
        with self.engine() as engine:
            self.train(engine, 2)
            parts = {"weight": engine.weights, **engine.optimizer_state()}
            stored = {key: deepcopy(part.state_dict()) for key, part in parts.items()}
            unbroken = self.train(engine, 3)
        with self.engine(seed=2) as engine:
            for key, part in {"weight": engine.weights, **engine.optimizer_state()}.items():
                part.load_state_dict(stored[key])
            assert self.train(engine, 3) == unbroken, "its weights and optimizer state must hold all that it needs"

    def test_it_measures_its_model(self) -> None:
        with self.engine() as engine:
            assert engine.size({"macs"})[0]["macs"] > 0
            assert engine.latency(engine.data.sample_inputs)[0] > 0

    def test_it_clips_gradients(self) -> None:
        with self.engine(optimizer={"type": "SGD", "params": {"lr": 1.0}}, grad_clip=1e-9) as engine:
            assert self.train(engine, 1) == pytest.approx(self.train(engine, 1)), "so short a step changes no loss"
