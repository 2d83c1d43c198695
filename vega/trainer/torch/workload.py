"""What a torch trial has to do, by arithmetic."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vega.config.node import Node
from vega.costs.timing import Workload
from vega.datasets.loaders import epoch_items, make_loader
from vega.datasets.splits import Data
from vega.networks.assembly import item_shape
from vega.networks.blueprint import describe_layers, is_described
from vega.networks.layers import DataShape
from vega.networks.measure import Measure
from vega.seeding import PrivateRandomness
from vega.trainer.job import Role
from vega.trainer.plan import DATA_FACTS
from vega.trainer.torch.batches import split_batch

if TYPE_CHECKING:
    from vega.trainer.torch.plan import TorchPlan


@dataclass(frozen=True)
class DataFacts:
    shape: DataShape
    samples: dict[str, int]


def shape_of(data: Data) -> DataShape:
    inputs = split_batch(make_loader(data.train, training=False).sample())[0]
    categories = data.train.parts[0].source.categories
    return DataShape(input_shape=item_shape(inputs), num_classes=data.num_classes, categories=categories)


def data_facts(plan: "TorchPlan", cache: dict[str, Any], data: Data | None = None) -> DataFacts:
    splits = plan.data.splits
    deciding = [splits["train"].node.without("batch_size").plain(), splits["val"].arguments, splits["test"].arguments]
    deciding.append(plan.data.fitted)
    desc = plan.recipe.desc or Node()
    deciding += [plan.model.pretrained, desc["pretrained"].given and desc.plain()]  # weights bring their size
    key = json.dumps([plan.data.source, deciding, plan.settings.refit, plan.recipe.role], sort_keys=True, default=str)
    known: dict[str, DataFacts] = cache.setdefault(DATA_FACTS, {})
    if key not in known:
        with PrivateRandomness(0).active():
            data = data or plan.open_data(cache)
            used = plan.splits_of(data)
            known[key] = DataFacts(shape_of(data), {name: len(split) for name, split in used.items()})
    return known[key]


def workload_of(plan: "TorchPlan", cache: dict[str, Any]) -> Workload:
    facts, settings, size = data_facts(plan, cache), plan.settings, Measure(())
    if plan.network is not None and is_described(plan.network):
        size = describe_layers(plan.network, facts.shape)[1]

    ranks = plan.distribution.size if plan.distribution else 1

    def batches_and_items(split: str, most: int | None) -> tuple[int, int]:
        loading = plan.data.splits[split].settings
        if split == "train":
            items = epoch_items(facts.samples[split], loading, True, ranks) // ranks
        else:
            items = -(-min(facts.samples.get(split, 0), (most or 10**12) * loading.batch_size) // ranks)
        items = min(items, (most or items) * loading.batch_size)
        return -(-items // loading.batch_size), items

    train, valid = (
        batches_and_items("train", settings.max_train_steps),
        batches_and_items("val", settings.max_valid_steps),
    )
    scored_again = not plan.trains or (plan.recipe.role is Role.SEARCH and bool(plan.evaluator_metrics))
    return Workload(
        epochs=settings.epochs if plan.trains else 0,
        folds=plan.folds,
        ranks=ranks,
        train_batches=train[0],
        train_items=train[1],
        valid_batches=valid[0],
        valid_items=valid[1],
        valid_interval=settings.valid_interval if settings.validates else 0,
        ending_items=facts.samples.get("test", 0) // ranks + valid[1] * scored_again,
        layers=size.layers,
        parameters=size.parameters,
        macs=size.macs,
        activations=size.activations,
    )
