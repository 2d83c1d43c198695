"""The order of a step's proposals and results, from which a resume rebuilds its strategy."""

from dataclasses import replace

from vega.report.records import Status, TrialRecord
from vega.report.store import RecordStore
from vega.search.strategy import Idle, Order, Strategy


def note_answer(store: RecordStore, step: str, answer: Order | Idle) -> None:
    if isinstance(answer, Order):
        store.append_journal(step, "order", vars(answer))
    else:
        store.append_journal(step, "wait", None)


def note_result(store: RecordStore, step: str, trial: TrialRecord) -> None:
    """A trial's row shows only its latest state, and one that is continued or retried has had others."""
    facts = ("id", "status", "performance", "epochs", "total_epochs", "seconds", "error")
    store.append_journal(step, "result", {name: getattr(trial, name) for name in facts})


def replay(store: RecordStore, step: str, strategy: Strategy, retry_failed: bool) -> list[Order]:
    """Bring a fresh strategy up to date, and return the orders that are still to be carried out."""
    trials = {trial.id: trial for trial in store.trials(step)}
    latest: dict[int, Order] = {}
    for kind, entry in store.journal(step):
        if kind == "result":
            order = latest[entry["id"]]
            facts = entry | {"status": Status(entry["status"]), "hps": order.hps, "extras": order.extras}
            strategy.tell(replace(trials[order.trial], **facts))
        elif kind == "order":
            latest[entry["trial"]] = order = Order(**entry)
            strategy.recall(order)
        else:
            strategy.recall(Idle.WAIT)
    to_run = {Status.RUNNING, Status.INTERRUPTED} | ({Status.FAILED} if retry_failed else set())
    return [order for trial, order in latest.items() if trials[trial].status in to_run]
