"""Where a step's trials run: on warm workers here, on groups of ranks, or on a Ray cluster. It is chosen only here.

Running a step's trials on the workers that the file asks for.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from vega.ascend.launch import HcclLauncher, local_table
from vega.config.diagnostics import Diagnostics
from vega.config.general import GeneralSettings
from vega.config.node import Node
from vega.errors import InputError
from vega.execution import snapshot
from vega.execution.context import StepPlan
from vega.execution.executor import Executor
from vega.execution.local import LocalPool
from vega.execution.ranks.copies import copy_launcher
from vega.execution.ranks.executor import RankGroups
from vega.execution.ranks.group import Launcher, Msrun
from vega.execution.ray.executor import RayExecutor, require_room
from vega.execution.resources import (
    Slot,
    describe_slots,
    share_machine,
    share_npus,
    usable_cores,
    visible_gpus,
    visible_npus,
)
from vega.execution.trial_loop import TrialLoop
from vega.horovod.launcher import HorovodLauncher, is_managed
from vega.networks.mindspore.limits import require_mindspore
from vega.report.records import TrialRecord
from vega.report.text import counted
from vega.trainer.distribution import Distribution, read_distribution
from vega.trainer.job import Job, Role
from vega.trainer.trial_config import Candidate, resolve

_MOST_CPU_RANKS = 4  # on one host, unless the file says


@dataclass(frozen=True)
class Placement:
    workers: int  # trials at once
    threads: int  # of each process
    processes_here: int  # for each trial
    description: str
    open: Callable[[StepPlan], AbstractContextManager[Executor]]


def place(step_plan: StepPlan, trials: int | None) -> Placement:
    general, usable_gpus = step_plan.context.general, step_plan.context.info.usable_gpus
    if step_plan.context.info.distributions:
        return _on_ranks(step_plan, trials)
    if general.cluster.ray_address and (not step_plan.role.inherits or step_plan.workers != 1):
        most = min(filter(None, (general.workers, trials)), default=None)
        count = min(room := require_room(general), most or room)
        description = f"{counted(count, 'worker')} of the Ray cluster, {counted(general.worker.cpus, 'thread')} each"
        return Placement(count, general.worker.cpus, 0, description, partial(_open_ray, most))
    if general.device_category == "NPU":
        slots = share_npus(step_plan.workers, trials)
    else:
        slots = share_machine(step_plan.workers, trials, general.device_category == "GPU", usable_gpus)
    return Placement(
        len(slots), slots[0].threads, 1, describe_slots(slots, usable_gpus is not None), partial(_open_pool, slots)
    )


def check_machines(general: GeneralSettings, written: Node, diagnostics: Diagnostics) -> None:
    """Report a cluster or a kind of device that is not there."""
    if general.cluster.ray_address:
        if not diagnostics.error_count:
            with diagnostics.blaming(written["cluster"]):
                require_room(general)
    elif general.device_category == "NPU":
        with diagnostics.blaming(written["device_category"]):
            require_mindspore()
            from vega.trainer.engines.mindspore.device import require_ascend

            require_ascend()


def require_possible(how: Distribution, general: GeneralSettings) -> None:
    """Raises InputError if these ranks cannot be had."""
    if copies := copy_launcher():
        if how.launcher == "horovod" or how.size > copies.copy.size:
            raise InputError(
                f"{copies.copy.size} copies of the command give at most that many ranks, and none of Horovod's"
            )
        return
    if how.launcher == "horovod":
        HorovodLauncher(general).check()
    if how.launcher == "hccl":
        if how.size > (table := local_table()).size:
            raise InputError(f"asks for {how.size} ranks, but {table.path} gives {counted(table.size, 'device')}")
        return
    hosts, gpus = host_count(how.launcher, general), devices_for(how.engine, general)
    if gpus and how.size > len(gpus) * hosts:
        each = f" on each of {hosts} hosts" * (hosts > 1)
        raise InputError(
            f"asks for {how.size} ranks, but there are {counted(len(gpus), general.device_category)}{each}"
        )


def all_ranks(launcher: str, engine: str, general: GeneralSettings) -> int:
    if launcher == "hccl":
        with suppress(InputError):  # which is reported before a run, but not by `vega check`
            return local_table().size
        return 1
    devices = len(devices_for(engine, general)) or min(usable_cores(), _MOST_CPU_RANKS)
    return devices * host_count(launcher, general)


def host_count(launcher: str, general: GeneralSettings) -> int:
    if launcher != "horovod":
        return 1
    given = os.environ.get("DLS_TASK_NUMBER", "")
    return max(int(given), 1) if given.isdecimal() else len(general.cluster.hosts)


def devices_for(engine: str, general: GeneralSettings) -> list[str]:
    """Return this host's accelerators that an engine can use."""
    if engine == "mindspore":
        return visible_npus() if general.device_category == "NPU" else []
    return visible_gpus() if general.device_category == "GPU" else []


def _on_ranks(step_plan: StepPlan, trials: int | None) -> Placement:
    general, kinds = step_plan.context.general, step_plan.context.info.distributions
    size, gpus = max(how.size for how in kinds), devices_for(kinds[0].engine, general)
    if kinds[0].engine == "torch":
        gpus = gpus[: step_plan.context.info.usable_gpus]
    hosts = max(host_count(how.launcher, general) for how in kinds)
    launchers = {how.launcher for how in kinds}
    if hosts > 1 or copy_launcher() or "hccl" in launchers or (is_managed() and "horovod" in launchers):
        count = 1
    else:
        holds = max(1, (len(gpus) or usable_cores()) // size)
        count = min(step_plan.workers or holds, trials or holds, holds if gpus else 2**16)
    # The same for every size of group, so that a sweep's scaling figures compare like with like.
    threads = max(1, usable_cores() // (count * -(-size // hosts)))
    shares = [",".join(gpus[n * size : (n + 1) * size]) or None for n in range(count)]
    slots = [Slot(threads, npu=own) if general.device_category == "NPU" else Slot(threads, own) for own in shares]
    up_to = "up to " * (len({how.size for how in kinds}) > 1)
    ranks = f"{up_to}{counted(size, 'rank')} ({kinds[0].launcher})"
    description = f"{counted(count, 'group')} of {ranks} on the {general.device_category if gpus else 'CPU'}"
    return Placement(count, threads, -(-size // hosts), description, partial(_open_ranks, slots))


@contextmanager
def _open_pool(slots: list[Slot], step_plan: StepPlan) -> Iterator[Executor]:
    setup = step_plan.setup
    assert setup.folder is not None
    content = snapshot.packed(snapshot.take(setup, step_plan.context.plugins))
    with (
        snapshot.written(setup.folder.temp / "snapshot.pkl", content) as path,
        closing(LocalPool(setup, path, slots, step_plan.context.warm_workers)) as pool,
    ):
        yield pool


def _open_ranks(slots: Sequence[Slot], step_plan: StepPlan) -> AbstractContextManager[Executor]:
    def distribution(job: Job) -> Distribution:
        trial_config = resolve(step_plan.section, Candidate.of(f"trial {job.trial}", job.hps, job.desc), step_plan.role)
        return read_distribution(trial_config.section["trainer"], Diagnostics()) or Distribution()

    def launcher(how: Distribution) -> Launcher:
        assert step_plan.setup.folder is not None
        launchers = {
            "horovod": HorovodLauncher(step_plan.context.general),
            "mindspore": Msrun(),
            "hccl": HcclLauncher(step_plan.setup.folder.logs),
        }
        return copy_launcher() or launchers.get(how.launcher, Launcher())

    if step_plan.context.warm_workers:
        step_plan.context.warm_workers.close()
    return closing(
        RankGroups(snapshot.take(step_plan.setup, step_plan.context.plugins), list(slots), distribution, launcher)
    )


def _open_ray(most: int | None, step_plan: StepPlan) -> AbstractContextManager[Executor]:
    return closing(
        RayExecutor(snapshot.take(step_plan.setup, step_plan.context.plugins), most, step_plan.context.progress.warning)
    )


def run_trials(step_plan: StepPlan, placement: Placement | None = None) -> list[TrialRecord]:
    """Run until the strategy is done, and return all of the step's trials."""
    context, setup, strategy = step_plan.context, step_plan.setup, step_plan.strategy()
    store, placement = context.reports.store, placement or place(step_plan, strategy.planned_trials)
    planned = None if context.allotment.endless else strategy.planned_trials
    step = store.update_step(context.name, planned_trials=planned)
    context.progress.step_started(step, store.trials(context.name))
    count = counted(planned, "trial") if planned else "trials"
    may_be_cut = planned and step_plan.role is Role.SEARCH and math.isfinite(context.info.budget_seconds)
    facts = [f"{'up to ' if may_be_cut else ''}{count} on {placement.description}"]
    if step_plan.role is Role.SEARCH:
        facts.append(", ".join(f"{way} {name}" for name, way in setup.objectives.items()))
    if step.samples:
        facts.append(", ".join(f"{count:,} {split}" for split, count in step.samples.items()) + " items")
    context.progress.note(f"[{context.name}] {'; '.join(facts)}")
    with placement.open(step_plan) as executor:
        keeper = context.keeper_for(step_plan, placement.workers)
        TrialLoop(context, setup, strategy, executor, step_plan.weights, step_plan.limits(), keeper).run()
    return list(store.trials(context.name))
