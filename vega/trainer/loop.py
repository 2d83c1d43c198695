"""The loop over epochs. It does no arithmetic, and needs no torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from vega.config.diagnostics import suggestion
from vega.errors import TrialFailed
from vega.report.ranking import DeclaredDirections, is_finite, known_direction, rank_key
from vega.report.records import Metrics, Objectives
from vega.seeding import derive_seed, seed_globals
from vega.trainer.callbacks import CallbackList
from vega.trainer.checkpoint import resume, save_checkpoint
from vega.trainer.distribution import Collectives
from vega.trainer.job import Role
from vega.trainer.metrics import as_metrics, require_finite
from vega.trainer.pacing import Metered
from vega.trainer.state import Loaders, Trainable, TrainState


class Passes(NamedTuple):
    """The two passes of an epoch. `valid` may also assign `state.performance`, or only feed `valid_metrics`."""

    train: Callable[[], Metrics | None]
    valid: Callable[[], Metrics | None]


def fit(
    state: TrainState, learner: Trainable, data: Loaders, callbacks: CallbackList, passes: Passes | None = None
) -> None:
    """Run the job's epochs, from the trial's checkpoint if it has one, and leave the best epoch's weights loaded.

    `passes` replace the learner's own. That is how a subclass of `vega.Trainer` brings its own loop over batches.
    """
    context = learner.assignment.context
    passes = passes or Passes(learner.train_epoch, learner.valid_epoch)
    callbacks.fire("before_train", {})
    if learner.assignment.plan.trains:
        with learner.training():
            for epoch in range(resume(state, learner, callbacks), state.last_epoch + 1):
                if state.should_stop:
                    break
                state.history[epoch] = _run_epoch(epoch, state, learner, data, callbacks, passes)
                state.should_stop = any(context.ranks.gather(state.should_stop))
                # Save before reporting: a resume can resend a lost report from the checkpoint, but not the reverse.
                context.stopwatch.switch("checkpoint", lap=True)
                is_last = state.should_stop or epoch >= state.last_epoch
                if is_last or learner.assignment.checkpoint_timer.is_due():
                    with learner.assignment.checkpoint_timer.timing():
                        save_checkpoint(epoch, state, learner, callbacks)
                context.stopwatch.switch("train")
                context.report(epoch, state.history[epoch], state.epochs)
                state.should_stop |= context.stopwatch.has_seen_enough
    context.stopwatch.switch("ending")
    if state.best_weights is not None and not state.paused:
        learner.load_weights(state.best_weights)
    elif state.history and not state.paused:
        learner.load_average()
    if state.history:
        latest = state.history[max(state.history)]
        state.performance = latest if state.paused else state.best_performance or latest
    callbacks.fire("after_train", {"summary_perfs": _summary(state)})


def _run_epoch(
    epoch: int, state: TrainState, learner: Trainable, data: Loaders, callbacks: CallbackList, passes: Passes
) -> Metrics:
    """Train for one epoch, validate if that is due, and return the metrics of both."""
    context, settings, pacer = learner.assignment.context, learner.assignment.plan.settings, learner.assignment.pacer
    context.stopwatch.switch("train", lap=True)
    address = (epoch, context.ranks.rank) if context.ranks.rank else (epoch,)  # rank 0 draws as a lone process does
    seed_globals(derive_seed(learner.assignment.seed, "epoch", *address))
    if hasattr(data.train, "set_epoch"):
        data.train.set_epoch(epoch)
    sizes = {"train_num_batches": data.batches("train"), "valid_num_batches": data.batches("valid")}
    callbacks.fire("before_epoch", epoch, sizes)
    learner.begin_epoch(epoch)
    with _wrapped(data, "train", _paced(learner, data, epoch)):
        metrics = as_metrics(passes.train() or {})
    learner.share_buffers()
    metrics = _mean_over_ranks(metrics, context.ranks)
    if pacer.epochs != state.epochs and context.job.time_limit:
        state.epochs = max(pacer.epochs, epoch + 1)
    state.should_stop |= pacer.finished and bool(pacer.skipped)
    if not is_finite(loss := metrics.get("train_loss", 0)):
        context.report(epoch, metrics)
        raise TrialFailed(f"the training loss is {loss} in epoch {epoch + 1}; is the learning rate too high?")
    summary = {"loss_avg": metrics.get("train_loss"), "cur_train_perfs": dict(metrics), "cur_valid_perfs": None}
    validates = learner.validates and (epoch % settings.valid_interval == 0 or epoch == state.last_epoch)
    if validates:
        with learner.averaged():
            logs = _validate(metrics, state, learner, data, callbacks, passes)
        summary |= logs
        metrics |= logs["cur_valid_perfs"]
    learner.end_epoch(metrics if validates else None)
    callbacks.fire("after_epoch", epoch, sizes | {"summary_perfs": _summary(state, metrics) | summary})
    return metrics


def _validate(
    training: Metrics, state: TrainState, learner: Trainable, data: Loaders, callbacks: CallbackList, passes: Passes
) -> dict[str, Any]:
    """Validate, keep the weights if they are the best so far, and return the logs of `after_valid`."""
    context = learner.assignment.context
    callbacks.fire("before_valid", {})
    state.performance = None
    learner.valid_metrics.reset()
    context.stopwatch.switch("valid", lap=True)
    with _wrapped(data, "valid", timed(learner, data.valid, data.batches("valid"))):
        scores = context.ranks.agree(as_metrics(passes.valid() or state.performance or learner.valid_metrics.results))
    context.stopwatch.switch("train")
    state.performance = scores
    criterion = best_epoch_criterion(learner, scores)
    improved = rank_key(scores, criterion) < rank_key(state.best_performance or {}, criterion)
    if improved:
        state.best_performance, state.best_weights = training | scores, learner.copy_weights()
    logs = {"cur_valid_perfs": scores, "best_valid_perfs": state.best_performance, "best_changed": improved}
    callbacks.fire("after_valid", logs)
    if improved:  # again, with anything that a callback has added to the scores
        state.best_performance = training | as_metrics(scores)
    return logs | {"cur_valid_perfs": as_metrics(scores)}


def best_epoch_criterion(learner: Trainable, scores: Metrics) -> Objectives:
    """Return what makes an epoch the best: the chosen metric and, to break ties, the validation loss."""
    plan, objectives = learner.assignment.plan, learner.assignment.context.setup.objectives
    preferred = [name for name in objectives if name in scores]
    key = plan.settings.perfs_cmp_key or next(iter([*preferred, *scores]), "")
    if key not in scores:
        raise TrialFailed(f"perfs_cmp_key '{key}' is not a validation metric{suggestion(key, scores)}")
    require_finite(scores, [key])
    declared: DeclaredDirections = {"loss": "min", **plan.metrics(), **objectives}
    direction = plan.settings.perfs_cmp_mode or declared.get(key)
    direction = direction or learner.valid_metrics.directions(with_results=True).get(key) or known_direction(key)
    if direction is None:
        raise TrialFailed(f"it is not known whether a lower or a higher '{key}' is better; set perfs_cmp_mode")
    breaks_ties = key != "loss" and is_finite(scores.get("loss"))
    return {key: direction, "loss": "min"} if breaks_ties else {key: direction}


def _summary(state: TrainState, *latest: Metrics) -> dict[str, object]:
    """Return the `summary_perfs` that Vega gives to callbacks."""
    epochs = [*state.history.values(), *latest]
    last = epochs[-1] if epochs else {}
    return {
        "loss_avg": last.get("train_loss"),
        "cur_train_perfs": last,
        "best_train_perfs": min(epochs, key=lambda metrics: metrics.get("train_loss", 0), default={}),
        "cur_valid_perfs": last,
        "best_valid_perfs": state.best_performance,
        "best_changed": False,
    }


def _mean_over_ranks(metrics: Metrics, ranks: Collectives) -> Metrics:
    if len(each := ranks.gather(metrics)) == 1:
        return metrics
    numeric = (name for name in each[0] if all(isinstance(own.get(name), float) for own in each))
    return each[0] | {name: sum(own[name] for own in each) / len(each) for name in numeric}


def timed(learner: Trainable, loader: Any, count: int) -> Any:
    """Return the loader, wrapped so that its batches are timed if the job is a probe (a timing run) or a sweep."""
    context = learner.assignment.context
    if loader is None or not (context.job.probe or context.setup.role is Role.SWEEP):
        return loader
    return Metered(loader, lambda batches: context.stopwatch.sample(batches, count, learner.synchronize))


def _paced(learner: Trainable, data: Loaders, epoch: int) -> object:
    """Return the training loader, wrapped under a budget so that the pacer can end the epoch early."""
    pacer, count = learner.assignment.pacer, data.batches("train")
    if data.train is None or not pacer.active or learner.assignment.context.job.probe:
        return timed(learner, data.train, count)
    return Metered(data.train, lambda batches: pacer.pace(batches, count, epoch, learner.catch_up))


@contextmanager
def _wrapped(data: Loaders, split: Literal["train", "valid"], wrapper: object) -> Iterator[None]:
    """Put a wrapper in a loader's place for one pass, so that a subclass's own loop is paced and timed too."""
    loader = getattr(data, split)
    setattr(data, split, wrapper)
    try:
        yield
    finally:
        if getattr(data, split) is wrapper:  # else the pass has assigned a loader of its own
            setattr(data, split, loader)
