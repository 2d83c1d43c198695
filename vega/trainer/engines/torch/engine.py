"""The torch engine, which takes the single steps of training and evaluation."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vega.datasets.loader import Loader
from vega.datasets.tensors import doubles, is_mps, map_members, send, to_device
from vega.errors import TrialFailed
from vega.networks.assembly import build_module
from vega.networks.onednn import work_around_onednn
from vega.networks.spec import is_described
from vega.networks.torch_folding import folding_frozen_norms
from vega.networks.weights import is_frozen_norm
from vega.problems.choice import classes_compete
from vega.report.records import ITEM_LATENCY_KEY, OUTLINE_KEY, Metrics
from vega.seeding import derive_seed, seed_globals
from vega.trainer.batches import compute_loss, first_items, in_full_precision, split_batch
from vega.trainer.calibration import output_weights
from vega.trainer.checkpoint import SPEED_KEY
from vega.trainer.class_balance import balanced_softmax_in, labels_of
from vega.trainer.distillation import StoredScores, Teacher
from vega.trainer.engine import Engine, TrialData
from vega.trainer.engines.torch import device as devices
from vega.trainer.engines.torch import parallel
from vega.trainer.engines.torch.cuda_graphs import GraphedTraining
from vega.trainer.engines.torch.device import to_channels_last, try_channels_last
from vega.trainer.engines.torch.frozen_features import FeatureCache
from vega.trainer.engines.torch.resizing import can_resize
from vega.trainer.engines.torch.speed import Speed
from vega.trainer.evaluator import measure_latency, model_size, outline, synchronize
from vega.trainer.job import Finished, JobContext
from vega.trainer.parameter_groups import GROUPING_KEYS
from vega.trainer.parts import build_loss, build_optimizer
from vega.trainer.spec import TrainingSpec
from vega.trainer.state import Loaders, Stateful


class TorchEngine(Engine):
    """Trains a torch module on the CPU or a GPU, alone or as one of several ranks."""

    backend = "pytorch"
    device: torch.device

    def __init__(self, plan: TrainingSpec, data: TrialData, context: JobContext) -> None:
        super().__init__(data, context)
        self._plan, self._settings, self._ranks = plan, plan.settings, context.ranks
        self.device = data.device
        self.channels_last = False  # whether the model has that memory layout, which its inputs then get too
        self._timing_device = plan.host.timing_device()  # at once, so that a missing GPU costs no training
        self._speed = Speed(plan.settings, self.device)
        self._graphs: GraphedTraining | None = None
        self._features: FeatureCache | None = None
        self._loader: Any = None  # of the training batches
        self._stored_scores: Tensor | None = None  # a teacher's, for that loader's items
        self._steps_in_all = 0
        self._chooses_speed = False  # on the next batch
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self._speed.precision is torch.float16)
        self._sharded = plan.is_sharded
        self._prepared: nn.Module | None = None
        self._averager: parallel.GradientAverager | None = None

    def build_model(self) -> None:
        plan, inputs = self._plan, self.data.sample_inputs
        if self.model is None and plan.network is not None:
            seed_globals(derive_seed(self.data.seed, "model"))
            self.model = build_module(plan.network, self.data.shape, to_device(inputs, torch.device("cpu")))
            self.built = self.model, plan.network
        if self.model is None or self.model is self._prepared:
            return
        plan.prepare(self.model, plan.initial_weights if self._ranks.rank == 0 else None, self.data)
        if self._prepared is not None and self.optimizer is not None and not self._optimizer_fits_model():
            self.optimizer = self.lr_scheduler = None  # they belonged to the replaced model
        self._prepared = work_around_onednn(self.model.to(self.device))
        wanted = self._settings.channels_last and not self._sharded
        self.channels_last = wanted and try_channels_last(self.model, inputs)
        if self._ranks.size > 1:
            self._distribute_model()

    def _optimizer_fits_model(self) -> bool:
        optimized = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
        return any(id(parameter) in optimized for parameter in self.model.parameters())

    def _distribute_model(self) -> None:
        parallel.copy_from_rank_zero([*self.model.parameters(), *self.model.buffers()], self._ranks)
        if syncbn := self._settings.syncbn:
            parallel.synchronize_batch_norms(self.model, self._ranks)
        if not self._sharded:
            self._averager = parallel.GradientAverager(self.model, self._ranks, lambda: self.step_due, not syncbn)
        elif self.optimizer is not None:
            raise TrialFailed("a mesh replaces the model's parameters, so leave the optimizer for the trainer to build")
        elif self._plan.distribution:
            parallel.shard(self.model, self._plan.distribution.axes, self.device)

    def new_loss(self) -> object:
        labels = labels_of(self._plan.training_split(self.data.splits))
        return build_loss(self._plan.loss, labels, self.data.splits.num_classes, self.device)

    def new_optimizer(self) -> torch.optim.Optimizer:
        grouping = {key: getattr(self._settings, key) for key in GROUPING_KEYS}
        return build_optimizer(self._plan.optimizer, self.model, **grouping)

    @contextmanager
    def training(self, loaders: Loaders, epochs: int, takes_the_steps: bool) -> Iterator[None]:
        settings, job = self._settings, self.context.job
        self._loader = loaders.train
        self._stored_scores = self._read_stored_scores()
        self._steps_in_all = epochs * loaders.batches("train")
        if self.device.type == "cuda" and settings.cuda_graphs and self._ranks.size == 1:
            self._graphs = GraphedTraining()
        if self._caches_features and epochs > 1:
            self._features = FeatureCache(loaders, bool(job.probe))
        is_ours = self.network is not None and is_described(self.network) and not self._sharded
        folds = is_ours and self._plan.model.freeze and not self._graphs
        try:
            with folding_frozen_norms(self.model) if folds else nullcontext():
                yield
            if self._features and job.probe:
                validations = math.ceil(epochs / max(settings.valid_interval, 1))
                self._features.correct_forecast(self.context.stopwatch, {"train": epochs, "valid": validations})
        finally:
            # Left to the garbage collector, graphs might be freed within a later capture.
            self._graphs = self._features = None

    @property
    def _caches_features(self) -> bool:
        wanted, job = self._settings.cache_features, self.context.job
        if wanted == "auto":  # features from other batches may differ in rounding, so a resume would not be exact
            has_budget = job.under_budget or (job.probe and self.context.setup.general.budget_seconds)
            wanted = bool(has_budget) and not self._plan.runs_users_code
        return bool(wanted) and self._ranks.size == 1

    def begin_epoch(self, epoch: int) -> None:
        # Ranks must all compute alike, and a probe has no time to spare.
        may_choose = self._speed.has_a_choice and self._ranks.size == 1 and not self.context.job.probe
        self._chooses_speed = may_choose and epoch == 0
        if self._averager:
            self._averager.follow(self.model)
        if self._features:
            self._features.follow(self.model)

    def set_training(self, training: bool) -> None:
        self.model.train(training)
        # A frozen norm's own hook does not run in a replay, and CUDA graphs would take the mode for a change.
        keeps_all, has_frozen = self._settings.keep_norm_statistics, self._plan.model.freeze
        for part in self.model.modules() if keeps_all or has_frozen else ():
            if isinstance(part, nn.modules.batchnorm._BatchNorm) and (keeps_all or is_frozen_norm(part)):
                part.eval()

    def make_batch(self, batch: object) -> object:
        return to_device(batch, self.device)

    def train_step(self, batch: object) -> dict[str, Any]:
        inputs, target = split_batch(batch)
        if self._chooses_speed:
            self._choose_speed(inputs, target)
        share = None
        if self._settings.mixup:
            share = float(np.random.beta(self._settings.mixup_alpha, self._settings.mixup_alpha))
            inputs = torch.lerp(inputs.roll(1, 0), inputs, share)
        logs: dict[str, object] = {}

        def backward() -> Tensor:
            output = self._training_pass(inputs, target)
            loss = self.loss_of(output, target)
            if share is not None:
                loss = share * loss + (1 - share) * self.loss_of(output, target.roll(1, 0))
            if distillation := self._plan.distillation:
                use_softmax = classes_compete(self._plan.data.problem, self.loss)
                loss = distillation.blend(loss, output, self._teachers_scores(inputs), use_softmax)
            self._scaler.scale(loss / self.accumulating if self.accumulating > 1 else loss).backward()
            logs.update(loss=loss.detach(), train_batch_output=output)
            return loss

        if isinstance(self.optimizer, torch.optim.LBFGS):  # it evaluates the loss as often as it likes

            def closure() -> Tensor:
                self.optimizer.zero_grad()
                return backward()

            self.optimizer.step(closure)
            return logs
        backward()
        if self.step_due:
            if self._settings.grad_clip:
                self._scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.model.parameters(), self._settings.grad_clip)
            self._scaler.step(self.optimizer)
            self._scaler.update()
            self.optimizer.zero_grad()
        return logs

    def _training_pass(self, inputs: object, target: object) -> object:
        progress = None if self.context.job.probe else self.schedule_progress
        model, inputs = self._left_to_run(self._speed.resized(inputs, target, progress))
        if self._graphs and isinstance(inputs, Tensor) and not self._speed.compiles:
            with self._speed.autocast():
                return self._graphs.run(model, inputs)
        return self._speed.run(model, inputs)

    def _left_to_run(self, inputs: object) -> tuple[nn.Module, object]:
        """Return the model and a batch's inputs in its layout, or its later layers and the cached features."""
        if self._features:
            with self._speed.autocast():
                if shortcut := self._features.shortcut(inputs, self.model.training, self._laid_out):
                    return shortcut
        return self.model, self._laid_out(inputs)

    def _choose_speed(self, inputs: object, target: object) -> None:
        stopwatch, self._chooses_speed = self.context.stopwatch, False
        begun, precision = stopwatch.elapsed, self._speed.precision
        may_mix = self._settings.mixup  # and then no input repeats
        model, inputs = (self.model, self._laid_out(inputs)) if may_mix else self._left_to_run(inputs)
        may_resize = model is self.model and can_resize(inputs, target)
        self._speed.choose(model, self.to_torch(inputs), self._steps_in_all, self.context.seconds_left, may_resize)
        if self._features and self._speed.precision is not precision:
            self._features.forget()
        stopwatch.move(stopwatch.elapsed - begun, "train", "setup")

    def _teachers_scores(self, inputs: object) -> Tensor:
        if self._stored_scores is not None and (items := self._loader.items_in(inputs)) is not None:
            return self._stored_scores[send(items, self.device)]
        with self._speed.autocast():
            return self._teacher.scores(inputs, balanced_softmax_in(self.loss))

    def _read_stored_scores(self) -> Tensor | None:
        file = self._plan.distillation and self._plan.distillation.scores
        if not (file and isinstance(self._loader, Loader)):
            return None
        return StoredScores.read(Path(file)).of(self._loader.split, balanced_softmax_in(self.loss), self.device)

    @cached_property
    def _teacher(self) -> Teacher:
        distillation = self._plan.distillation
        assert distillation is not None
        key = ("teacher", distillation.teacher)
        module, fitted_to = self.context.cache.get(key, lambda: distillation.load_teacher(self.data.shape))
        teacher = Teacher(module.to(self.device), fitted_to, self.data.shape, self.data.splits.preprocessing)
        if self._settings.channels_last and try_channels_last(module, teacher.own_inputs(self.data.sample_inputs)):
            teacher.lay_out = to_channels_last
        return teacher

    def after_batch(self, index: int, count: int, loss: object) -> None:
        if self.context.job.under_budget and self._ranks.size == 1:
            devices.governor(self.context.cache).check()

    def share_buffers(self) -> None:
        parallel.copy_from_rank_zero(list(self.model.buffers()), self._ranks)

    def valid_step(self, batch: object) -> dict[str, Any]:
        return {"valid_batch_output": self.forward(split_batch(batch)[0])}

    def valid_loss(self, output: object, target: object) -> Tensor:
        return doubles(self.loss_of(output, target))

    def forward(self, inputs: object) -> object:
        """Run the model in the trial's precision and memory layout."""
        return self._speed.run(*self._left_to_run(inputs))

    def loss_of(self, output: object, target: object) -> Tensor:
        """Return the loss in full precision. Autocast would refuse some losses on a GPU, and round others."""
        return compute_loss(self.loss, self.to_torch(output), target)

    def to_torch(self, value: object) -> object:
        return in_full_precision(value) if self._speed.precision else value

    def use_full_precision(self) -> None:
        self._speed.precision = None

    def divide_scores(self, temperature: float) -> None:
        names = output_weights(self.model, self._laid_out(self.data.sample_inputs))
        weights: Any = self.weights.state_dict()  # by way of the state dict, since the weights may be sharded
        self.weights.load_state_dict(weights | {name: weights[name] / temperature for name in names})

    def _laid_out(self, inputs: object) -> object:
        if is_mps(self.device):  # also images that a loader has left in channels_last
            return map_members(inputs, lambda part: part.contiguous() if isinstance(part, Tensor) else part)
        return to_channels_last(inputs) if self.channels_last else inputs

    @property
    def weights(self) -> Stateful:
        return parallel.Unsharded(self.model) if self._sharded else self.model

    def optimizer_state(self) -> dict[str, Stateful]:
        optimizer = parallel.Unsharded(self.optimizer) if self._sharded else self.optimizer
        parts: dict[str, Stateful] = {"optimizer": optimizer, "scaler": self._scaler}
        if self._speed.has_a_choice:
            parts[SPEED_KEY] = self._speed
        # A built-in loss's tensors are settings, which a trial that clones another's checkpoint must not load.
        if isinstance(self.loss, nn.Module) and not type(self.loss).__module__.startswith(("torch.", "vega.")):
            parts["loss"] = self.loss
        return parts

    def synchronize(self) -> None:
        synchronize(self.device)

    def size(self, needed: set[str]) -> tuple[Metrics, dict[str, str]]:
        return model_size(self.model, self.network, self.data.shape, self.data.sample, needed)

    def latency(self, inputs: object) -> tuple[float, str]:
        host, device, model = self._plan.host, self._timing_device, self.model
        inputs = to_device(inputs, device)
        if self._sharded and device != self.device:  # shards cannot move, and the time does not depend on the weights
            if self.network is None:
                raise TrialFailed("a sharded model of your own can only be timed with `latency_device: GPU`")
            model = build_module(self.network, self.data.shape, inputs)
        moves = model is self.model and device != self.device
        try:
            if moves:
                model.to(device)
            time = measure_latency(model, self._laid_out(inputs), device, host.latency_threads, self._ranks.agree)
            return time, host.latency_device
        finally:
            if moves:
                model.to(self.device)

    def finish(self, result: Finished, weights_file: Path) -> Finished:
        if self._plan.trial_config.role.inherits and self.model is not None and not self._sharded:
            if not (self.network and is_described(self.network)):  # else the report draws it from its description
                result = replace(result, notes=result.notes | {OUTLINE_KEY: outline(self.model)})
            # The latency of one item is for the report. It is not among the metrics, since those repeat exactly.
            with suppress(Exception), self.context.timing_lock.alone_if_others_pause():  # a network may refuse one item
                item = self._laid_out(first_items(self.data.sample_inputs, 1))
                time = measure_latency(self.model, item, self.device, threads=1)
                result = replace(result, clocked={ITEM_LATENCY_KEY: {self.device.type: time}})
        if self.device.type == "cuda":
            self.context.stopwatch.note_size("device_bytes", torch.cuda.max_memory_reserved(self.device))
        return result
