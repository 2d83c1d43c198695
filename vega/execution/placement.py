"""Decides where a step's trials run, and runs them there: on local workers, on groups of ranks, or on a Ray cluster."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial

from vega.config.diagnostics import Diagnostics
from vega.config.general import GeneralSettings
from vega.config.node import Node
from vega.errors import InputError
from vega.execution import resources, snapshot
from vega.execution.context import StepPlan, TrialNeeds
from vega.execution.executor import Executor
from vega.execution.local import LocalPool
from vega.execution.ranks.copies import copy_launcher
from vega.execution.ranks.executor import RankGroups
from vega.execution.ranks.group import Launcher
from vega.execution.ray.executor import RayExecutor, require_room
from vega.execution.resources import Slot, usable_cores
from vega.execution.trial_loop import TrialLoop
from vega.networks.mindspore.limits import require_mindspore
from vega.registry import ClassFactory, ClassType
from vega.report.records import TrialRecord
from vega.report.text import counted
from vega.trainer.distribution import Distribution, read_distribution
from vega.trainer.job import Job, Role
from vega.trainer.trial_config import Candidate, resolve

_MOST_CPU_RANKS = 4  # on one host, unless the file says


@dataclass(frozen=True)
class Placement:
    """Where a step's trials will run: how many workers, with how many threads. `open` starts them as an executor."""

    workers: int  # trials at once
    threads: int  # of each process
    processes_here: int  # for each trial
    description: str
    open: Callable[[StepPlan], AbstractContextManager[Executor]]


def run_trials(step_plan: StepPlan, placement: Placement | None = None) -> list[TrialRecord]:
    """Start a step's workers, run trials until its search strategy is done, and return all of the step's trials."""
    context, setup, strategy = step_plan.context, step_plan.setup, step_plan.strategy()
    store, placement = context.reports.store, placement or place(step_plan, strategy.planned_trials)
    planned = None if context.allotment.endless else strategy.planned_trials
    step = store.update_step(context.name, planned_trials=planned)
    context.progress.step_started(step, store.trials(context.name))
    count = counted(planned, "trial") if planned else "trials"
    may_be_cut = planned and step_plan.role is Role.SEARCH and context.has_budget
    facts = [f"{'up to ' if may_be_cut else ''}{count} on {placement.description}"]
    if step_plan.role is Role.SEARCH:
        facts.append(", ".join(f"{way} {name}" for name, way in setup.objectives.items()))
    if step.samples:
        facts.append(", ".join(f"{count:,} {split}" for split, count in step.samples.items()) + " items")
    context.progress.note(f"[{context.name}] {'; '.join(facts)}")
    simulated = context.simulated_workers
    with closing(simulated(step_plan, placement.workers)) if simulated else placement.open(step_plan) as executor:
        timekeeper = context.timekeeper_for(step_plan, placement.workers)
        TrialLoop(context, setup, strategy, executor, step_plan.weights, step_plan.limits(), timekeeper).run()
    return list(store.trials(context.name))


def place(step_plan: StepPlan, trials: int | None) -> Placement:
    """Choose the workers for a step that plans this many trials, or an unknown number. Nothing is started."""
    general, needs = step_plan.context.general, step_plan.context.info.trials or TrialNeeds()
    if needs.distributions:
        return _on_ranks(step_plan, needs, trials)
    if general.cluster.ray_address and (not step_plan.role.inherits or step_plan.workers != 1):
        most = min(filter(None, (general.workers, trials)), default=None)
        room = require_room(general)
        count = min(room, most or room)
        description = f"{counted(count, 'worker')} of the Ray cluster, {counted(general.worker.cpus, 'thread')} each"
        return Placement(count, general.worker.cpus, 0, description, partial(_open_ray, most))
    if general.device_category == "NPU":
        slots = resources.share_npus(step_plan.workers, trials)
    elif general.device_category == "MPS":
        slots = resources.share_mps(step_plan.workers, trials)
    else:
        slots = resources.share_machine(step_plan.workers, trials, general.device_category == "GPU", needs.usable_gpus)
    description = resources.describe_slots(slots, needs.usable_gpus is not None)
    return Placement(len(slots), slots[0].threads, 1, description, partial(_open_pool, slots))


def check_machines(general: GeneralSettings, written: Node, diagnostics: Diagnostics) -> None:
    """Add an error to `diagnostics` if the Ray cluster or the Ascend devices that `general` asks for are unusable."""
    if general.cluster.ray_address:
        if not diagnostics.error_count:
            with diagnostics.blaming(written["cluster"]):
                require_room(general)
    elif general.device_category == "NPU":
        with diagnostics.blaming(written["device_category"]):
            require_mindspore()
            from vega.trainer.engines.mindspore.device import require_ascend

            require_ascend()
    elif general.device_category == "MPS":
        with diagnostics.blaming(written["device_category"]):
            from vega.trainer.engines.torch.device import choose_device

            choose_device("MPS")


def require_possible(how: Distribution, general: GeneralSettings) -> None:
    """Raise InputError if the ranks that a trial asks for cannot be started."""
    if general.device_category == "MPS":
        raise InputError("MPS is one device, so it cannot have several ranks")
    if copies := copy_launcher():
        size = copies.copy.size
        if how.launcher == "horovod" or how.size > size:
            raise InputError(f"{size} copies of the command give at most that many ranks, and none of Horovod's")
        return
    launcher = _launcher(how.launcher)
    launcher.require(how.size, general)
    capacity, devices = launcher.capacity(general), len(_devices_for(how.engine, general))
    if capacity.ranks is None and devices and how.size > devices * capacity.hosts:
        each = f" on each of {capacity.hosts} hosts" if capacity.hosts > 1 else ""
        raise InputError(f"asks for {how.size} ranks, but there are {counted(devices, general.device_category)}{each}")


def all_ranks(launcher: str, engine: str, general: GeneralSettings) -> int:
    """Return the default world size: one rank for each device (or core, up to 4), on each of the launcher's hosts."""
    capacity = _launcher(launcher).capacity(general)
    devices = len(_devices_for(engine, general)) or min(usable_cores(), _MOST_CPU_RANKS)
    return capacity.ranks or devices * capacity.hosts


def _launcher(name: str) -> Launcher:
    """Look a launcher up in the registry, since some live in packages above this one. The check reports a bad name."""
    is_known = ClassFactory.is_exists(ClassType.LAUNCHER, f"_{name}")
    kind: type[Launcher] = ClassFactory.get_cls(ClassType.LAUNCHER, f"_{name}") if is_known else Launcher
    return kind()


def _devices_for(engine: str, general: GeneralSettings) -> list[str]:
    """Return this host's accelerators that an engine can use."""
    if engine == "mindspore":
        return resources.visible_npus() if general.device_category == "NPU" else []
    return resources.visible_gpus() if general.device_category == "GPU" else []


def _on_ranks(step_plan: StepPlan, needs: TrialNeeds, trials: int | None) -> Placement:
    general, kinds = step_plan.context.general, needs.distributions
    size, gpus = max(how.size for how in kinds), _devices_for(kinds[0].engine, general)
    if kinds[0].engine == "torch":
        gpus = gpus[: needs.usable_gpus]
    capacities = [_launcher(how.launcher).capacity(general) for how in kinds]
    ranks_here = math.ceil(size / max(capacity.hosts for capacity in capacities))
    if copy_launcher() or any(capacity.is_exclusive for capacity in capacities):
        count = 1
    else:
        holds = max(1, (len(gpus) or usable_cores()) // size)
        count = min(step_plan.workers or holds, trials or holds)
        if gpus:  # groups may share cores, but not devices
            count = min(count, holds)
    # The same for every size of group, so that a sweep's scaling figures compare like with like.
    threads = max(1, usable_cores() // (count * ranks_here))
    shares = [",".join(gpus[n * size : (n + 1) * size]) or None for n in range(count)]
    slots = [Slot(threads, npu=own) if general.device_category == "NPU" else Slot(threads, own) for own in shares]
    up_to = "up to " if len({how.size for how in kinds}) > 1 else ""
    ranks = f"{up_to}{counted(size, 'rank')} ({kinds[0].launcher})"
    description = f"{counted(count, 'group')} of {ranks} on the {general.device_category if gpus else 'CPU'}"
    return Placement(count, threads, ranks_here, description, partial(_open_ranks, slots))


@contextmanager
def _open_pool(slots: list[Slot], step_plan: StepPlan) -> Iterator[Executor]:
    setup, context = step_plan.setup, step_plan.context
    assert setup.folder is not None
    content = snapshot.packed(snapshot.take(setup, context.plugins))
    with (
        snapshot.written(setup.folder.temp / "snapshot.pkl", content) as file,
        closing(LocalPool(setup, file, slots, context.warm_workers, context.fork_server)) as pool,
    ):
        yield pool


def _open_ranks(slots: Sequence[Slot], step_plan: StepPlan) -> AbstractContextManager[Executor]:
    def launch_of(job: Job) -> tuple[Distribution, Launcher]:
        trial_config = resolve(step_plan.section, Candidate.of(f"trial {job.trial}", job.hps, job.desc), step_plan.role)
        how = read_distribution(trial_config.section["trainer"], Diagnostics()) or Distribution()
        return how, copy_launcher() or _launcher(how.launcher)

    context = step_plan.context
    if context.warm_workers:
        context.warm_workers.close()
    return closing(RankGroups(snapshot.take(step_plan.setup, context.plugins), slots, launch_of))


def _open_ray(most: int | None, step_plan: StepPlan) -> AbstractContextManager[Executor]:
    context = step_plan.context
    return closing(RayExecutor(snapshot.take(step_plan.setup, context.plugins), most, context.progress.warning))
