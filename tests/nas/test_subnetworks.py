"""The search inside pretrained networks: its probes, its space, what it finds out about images, and whole runs."""

import itertools
import json
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TASK, needs, run, write
from PIL import Image
from sklearn.datasets import load_digits

from vega.config.diagnostics import ConfigError
from vega.config.limits import Limits
from vega.inference.shipping import Shipment
from vega.nas.subnetworks import ranking, search, teaching, trial, tuning
from vega.nas.subnetworks.probe import NORM_EPSILON, Probe, Task
from vega.nas.subnetworks.recipe import Augmentation, Conditions, hyperparameters
from vega.nas.subnetworks.samples import Images
from vega.nas.subnetworks.space import Space, usual_sizes
from vega.networks.public_weights import fetch
from vega.networks.published import PUBLISHED
from vega.networks.weights import read_tensors
from vega.report.records import Status
from vega.report.server import ReportServer
from vega.trainer.distillation import Distillation, Teacher

SMALL, TRANSFORMER = "mobilenetv3_small_050", "vit_small_patch14_dinov2"
CPU = torch.device("cpu")


@pytest.fixture
def files():
    found, failure = fetch([SMALL])
    needs(failure is None, "the Hugging Face hub")
    return found


def made_up(kind, count=60):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(count, 7, generator=generator) * 3 + 1
    signal = features[:, :3] + torch.randn(count, 3, generator=generator)
    targets = {"class": (signal + torch.tensor([3, 0, 0])).argmax(1), "labels": signal > 2, "quantity": signal[:, 0]}
    return features, Task(kind, targets[kind], 1 if kind == "quantity" else 3)


@pytest.mark.parametrize("kind", ["class", "labels", "quantity"])
def test_the_closed_form_equals_a_ridge_that_never_saw_the_fold(kind):
    features, task = made_up(kind)
    folds = list(torch.arange(60).view(12, 5).T)
    probe, others = Probe(features, task, folds, strength=0.5), features.flip(1)
    head, weights = probe.head(), task.even_weights
    standard, other = ((each - head.mean) / (head.variance + NORM_EPSILON).sqrt() for each in (features, others))
    design, other = (torch.cat([each, torch.ones(60, 1)], 1) for each in (standard, other))
    centered, penalty = task.values - weights @ task.values, torch.tensor([0.5 * 7 / 60 + 7e-4] * 7 + [0]).diag()
    held_out, mirrored = torch.zeros_like(centered), torch.zeros_like(centered)
    for fold in folds:
        weighted = design * weights.index_fill(0, fold, 0)[:, None]
        solution = torch.linalg.solve(weighted.T @ design + penalty, weighted.T @ centered)
        held_out[fold], mirrored[fold] = design[fold] @ solution, other[fold] @ solution
    factors, offsets = task.as_logits(held_out)
    close = {"atol": 2e-3, "rtol": 2e-3}
    torch.testing.assert_close(probe.outputs, held_out * factors + offsets, **close)
    torch.testing.assert_close(probe.outputs_for(others), mirrored * factors + offsets, **close)
    torch.testing.assert_close(probe.head(folds[2]).outputs(features[folds[2]]), probe.outputs[folds[2]], **close)
    assert probe.loss < 0.8 * task.guessing_loss


def test_a_rare_label_does_not_spoil_the_others():
    features, task = made_up("labels", count=600)
    with_rare = Task("labels", torch.cat([task.targets, torch.arange(600)[:, None] < 2], 1), 4)
    folds = list(torch.arange(600).view(60, 10).T)
    alone, together = (Probe(features, each, folds, 0.5).outputs for each in (task, with_rare))
    torch.testing.assert_close(together[:, :3], alone, atol=1e-3, rtol=1e-3)
    assert (together[:, 3] < 0).all()


def test_copies_in_one_group_cannot_make_noise_look_learnable():
    features, labels = torch.randn(40, 200, generator=torch.Generator().manual_seed(0)), torch.arange(40) % 2
    features, labels, groups = features.repeat(2, 1), labels.repeat(2), np.tile(np.arange(40), 2)
    task = Task("class", labels, 2)
    order = torch.randperm(80, generator=torch.Generator().manual_seed(0))
    apart, together = list(order.view(10, 8)), Images(features, labels, groups).folds(by_class=True)
    assert Probe(features, task, apart, 0.1).loss < 0.5 * task.guessing_loss
    assert Probe(features, task, together, 0.1).loss > 0.9 * task.guessing_loss


def space_with(**limits):
    return Space(3, 10, Limits(**limits), Shipment())


@pytest.mark.parametrize("limits", [{"parameters": 100_000}, {"size": 120_000}])
def test_pruned_candidates_are_deeper_than_any_cut_and_fill_the_limit(limits):
    space = space_with(**limits)
    cuts = space.cuts("mobilenetv3_small_100", 96)
    within = space.count_within(cuts)
    assert space.cost(cuts[within - 1])
    assert not space.cost(cuts[within])
    pruned = list(space.pruned(cuts, within))
    assert any(candidate.network.skip for candidate in pruned)
    for candidate in pruned:
        assert candidate.network.depth > within
        used = candidate.measure.parameters if "parameters" in limits else space.cost(candidate).bytes
        assert 0.7 < used / max(limits.values()) <= 1


def ranking_of(files, **limits):
    """Return a ranking of a few noisy images, on a clock that stands still."""
    targets = torch.arange(12) % 2
    images = Images(torch.randint(255, (12, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte(), targets)
    return ranking.Ranking(
        space=Space(3, 2, Limits(**limits), Shipment()),
        files=files,
        images=images,
        all_images=len(images),
        task=Task("class", targets, 2),
        folds=images.folds(True),
        unlearnt=None,
        device=CPU,
        score=lambda outputs, targets: {},
        clock=lambda: 0.0,
        epochs_for=lambda seconds: 100.0,
    )


def test_the_leading_backbone_is_pruned_at_two_sizes_before_further_prunings_are_tried(files):
    ranked, sizes = ranking_of(files, parameters=50_000), [32, 48]
    list(ranked.scout(sizes, until=1))
    cuts = len(ranked.found)
    list(itertools.islice(ranked.explore(sizes, until=1), 3))
    assert {probed.candidate.size for probed in ranked.found[cuts:]} == set(sizes)


def test_a_limit_that_nothing_meets_names_one_that_is_met():
    nearest = space_with(parameters=10, size=100).nearest_limits()
    assert (space := space_with(**nearest)).cost(space.from_scratch(64))
    assert space_with(parameters=int(nearest["parameters"]) - 1).nearest_limits()


def test_a_deep_cut_with_a_narrower_head_counts_although_one_before_it_is_too_large():
    space = Space(3, 1000, Limits(parameters=300_000), Shipment())
    cuts = space.cuts("mobilenetv3_small_100", 96)
    fitting = [cut.measure.parameters <= 300_000 for cut in cuts]
    within = space.count_within(cuts)
    assert not all(fitting[:within])
    assert fitting[within - 1 :] == [True] + [False] * (len(cuts) - within)


def test_sizes_enlarge_small_images_and_shrink_photographs():
    assert [usual_sizes(side, False) for side in (8, 32, 2000)] == [
        [32, 48, 64],
        [48, 64, 96, 128],
        [96, 128, 160, 224],
    ]
    assert usual_sizes(2000, True)[0] == 32


def test_first_blocks_are_frozen_only_where_that_saves_needed_time():
    cut = space_with().cuts("mobilenetv3_small_100", 96)[4]
    assert "model.freeze" not in hyperparameters(cut, Conditions(epochs=100))
    assert hyperparameters(cut, Conditions(epochs=2))["model.freeze"][:3] == ["conv_stem", "bn1", "blocks.0.0"]


def test_the_rate_is_lower_for_large_networks_and_short_trainings():
    def factor(name, **conditions):
        cut = space_with().cuts(name, 96)[7 if name == SMALL else -1]
        return hyperparameters(cut, Conditions(images=1000, **conditions)).get("trainer.lr_factor", 1)

    assert factor(SMALL, epochs=50) == 1
    assert factor(SMALL, epochs=3) == factor(SMALL, epochs=50, seen=3000) == 0.5
    assert 0.3 < factor("mobilenetv3_large_100", epochs=50) < 0.4


def test_many_photographs_in_few_epochs_get_more_frozen_blocks_and_a_lower_rate():
    cut = space_with().cuts("mobilenetv3_large_100", 96)[8]
    hurried, calm = (hyperparameters(cut, Conditions(images=10_000, epochs=epochs)) for epochs in (8, 20))
    assert set(hurried["model.freeze"]) > set(calm["model.freeze"])
    assert (hurried["trainer.lr_factor"], calm.get("trainer.lr_factor", 1)) == (0.7, 1)


@pytest.mark.parametrize(
    ("changed", "mixup"),
    [
        ({}, 0.4),
        ({"epochs": 10}, None),
        ({"images": 1000}, None),
        ({"images": 50_000}, None),
        ({"seen": 3000}, None),
        ({"may_blend": False}, None),
        ({"augmentation": Augmentation(background=255)}, None),
    ],
)
def test_only_thousands_of_photographs_in_many_epochs_get_mixup(changed, mixup):
    conditions = Conditions(**{"images": 7000, "epochs": 20, "may_blend": True} | changed)
    hps = hyperparameters(space_with().cuts(SMALL, 96)[7], conditions)
    assert hps.get("trainer.mixup") == mixup
    if mixup:
        assert hps["trainer.lr_factor"] == 0.5


@pytest.mark.parametrize(("epochs", "seen", "is_long"), [(50, None, True), (10, None, False), (50, 3000, False)])
def test_only_a_long_final_training_gets_dropout_and_bent_drawings(epochs, seen, is_long):
    conditions = Conditions(augmentation=Augmentation(background=255), epochs=epochs, images=1000, seen=seen)
    hps = hyperparameters(space_with().cuts(SMALL, 96)[7], conditions)
    assert ("network.dropout" in hps) == is_long
    assert ({"type": "RandomWarp", "fill": 255} in hps["dataset.transforms"]) == is_long


def test_two_views_never_cost_a_limit_or_the_precision_of_the_file():
    cut = space_with().cuts(SMALL, 96)[7]
    in_floats = space_with().cost(cut).bytes
    assert space_with(parameters=cut.measure.parameters).allows(cut, "shifted")
    assert space_with(size=in_floats + 1000).allows(cut, "mirrored")
    assert not space_with(size=in_floats).allows(cut, "shifted")
    assert not space_with(latency="1s").allows(cut, "shifted")
    assert not space_with().allows(space_with().smallest, "shifted")


def strokes(kinds, count=40):
    """Images of two classes of drawings, each at random places on a black ground."""
    bar, rng, images = torch.eye(12), np.random.default_rng(0), []
    shapes = {"\\": bar, "/": bar.flip(1), "-": torch.zeros(12, 12), "|": torch.zeros(12, 12)}
    shapes["-"][5:7], shapes["|"][:, 5:7] = 1, 1
    for kind in kinds * count:
        top, left = map(int, rng.integers(3, 18, 2))
        images.append(torch.nn.functional.pad(shapes[kind] * rng.uniform(150, 255), (left, 20 - left, top, 20 - top)))
    return Images(torch.stack(images)[:, None].byte(), torch.arange(len(kinds)).repeat(count))


@pytest.mark.parametrize(("kinds", "harmless"), [("-|", True), ("\\/", False)])
def test_mirroring_is_found_harmful_where_it_changes_the_class(kinds, harmless, files):
    images = strokes(kinds)
    probing = ranking.Ranking(
        space=Space(1, 2, Limits(), Shipment()),
        files=files,
        images=images,
        all_images=len(images),
        task=Task("class", images.targets, 2),
        folds=images.folds(by_class=True),
        unlearnt=None,
        device=CPU,
        score=lambda outputs, targets: {},
        clock=lambda: 0.0,
        epochs_for=lambda seconds: 10.0,
    )
    list(probing.scout([32], until=1))
    assert probing.augmentation().horizontal_mirror == harmless
    assert images.background() == 0


def write_search(count, general=None, later=None, **algorithm):
    found = load_digits(n_class=3)
    for number, (image, label) in enumerate(zip(found.images[:count], found.target, strict=False)):
        Path(f"digits/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype(np.uint8)).save(f"digits/{label}/{number}.png")
    step = {
        "pipe_step": {"type": "SearchPipeStep"},
        "search_algorithm": {"type": "SubnetworkSearch", "backbones": [SMALL], "sizes": [32], **algorithm},
        "dataset": {"type": "ClassificationDataset", "data_path": "digits", "channels": 1, "train_portion": 0.7},
        "trainer": {"optimizer": {"type": "AdamW", "params": {"lr": 0.002}}, "lr_scheduler": "OneCycleLR"},
    }
    write("", general, search=step, **later or {})
    return step


def trials():
    with ReportServer(TASK) as reports:
        return list(reports.store.trials("search"))


def test_few_images_are_judged_by_probes_alone_and_the_winner_is_a_working_model(files, inline):
    scoring = {"pipe_step": {"type": "BenchmarkPipeStep"}, "dataset": {"ref": "search.dataset"}}
    write_search(150, {"limits": {"parameters": 30_000}}, {"score": scoring}, from_scratch=False)
    run()
    winner, *others = trials()
    assert {each.extras["stage"] for each in [winner, *others]} == {"probe"}
    assert (winner.status, {each.status for each in others}) == (Status.FINISHED, {Status.STOPPED})
    within = [each for each in others if not each.extras.get("over_limits")]
    assert winner.performance["loss"] < statistics.median(each.performance["loss"] for each in within)
    assert max(each.performance["parameters"] for each in [winner, *within]) <= 30_000
    assert any(each.desc.get("max_channels") for each in within)
    kept = {int(path.parent.name) for path in TASK.glob("workers/search/*/*.pth")}
    assert kept == {each.id for each in [winner, *others] if each.extras.get("exportable")}
    assert len(kept) > 1
    scored = json.loads((TASK / "output/score/performance_1.json").read_text())
    assert scored["parameters"] == winner.performance["parameters"]
    assert scored["test_accuracy"] > 0.8
    assert "views" not in winner.desc  # these digits are aligned, and a shift costs a third of the accuracy


@pytest.mark.parametrize(("setting", "views"), [("auto", "mirrored"), ("single", None)])
def test_the_winner_alone_takes_two_views_of_images_whose_place_does_not_matter(setting, views, files, inline):
    scoring = {"pipe_step": {"type": "BenchmarkPipeStep"}, "dataset": {"ref": "search.dataset"}}
    write_search(0, later={"score": scoring}, from_scratch=False, views=setting, mirror="horizontal")
    noise, images = torch.Generator().manual_seed(0), strokes("-|", count=120)
    for number, (pixels, label) in enumerate(zip(images.pixels, images.targets, strict=True)):
        noisy = pixels[0] // 4 + torch.randint(190, (32, 32), generator=noise)
        Path(f"digits/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(noisy.byte().numpy()).save(f"digits/{label}/{number}.png")
    run()
    winner, *others = trials()
    assert winner.desc.get("views") == views
    assert not any("views" in each.desc for each in others)
    assert json.loads((TASK / "output/score/performance_1.json").read_text())["macs"] == winner.performance["macs"]


def taught_batches(monkeypatch, **dataset):
    """Search under a tight limit, and train. Return the scores that were taught, and the teacher's passes."""
    monkeypatch.setattr(teaching, "_TEACHERS_LEAD", 1.0)
    monkeypatch.setattr(teaching, "has_bf16", lambda device: False)
    taught, passes, blend, scores = [], [], Distillation.blend, Teacher.scores
    monkeypatch.setattr(Distillation, "blend", lambda *given: taught.append(given[3]) or blend(*given))
    monkeypatch.setattr(Teacher, "scores", lambda *given: passes.append(1) or scores(*given))
    trainer = {"ref": "search.trainer", "epochs": 1, "refit": "all"}
    step = {"pipe_step": {"type": "FullyTrainPipeStep"}, "dataset": {"ref": "search.dataset"} | dataset}
    write_search(150, {"limits": {"parameters": 2500}}, {"train": step | {"trainer": trainer}}, from_scratch=False)
    run()
    return torch.cat(taught), len(passes)


@pytest.fixture
def eager_mixup(monkeypatch):
    monkeypatch.setattr(Conditions, "needs_mixup", property(lambda conditions: conditions.may_blend))


def test_a_winner_without_a_teacher_may_be_blended(files, inline, eager_mixup):
    write_search(150, from_scratch=False)
    run()
    assert not list(TASK.glob("workers/search/*/teacher_scores.pth"))
    assert "trainer.mixup" in trials()[0].hps


def test_a_teacher_scores_each_image_once_and_training_takes_those_scores(files, inline, monkeypatch, eager_mixup):
    taught, passes = taught_batches(monkeypatch)
    assert "trainer.mixup" not in trials()[0].hps
    (table,) = read_tensors(TASK / "workers/search/1/teacher_scores.pth")["tables"].values()
    assert passes == 0
    assert len({*map(tuple, taught.tolist())} & {*map(tuple, table.tolist())}) == len(taught) == 128
    assert (table.argmax(1) == torch.arange(150) // 50).float().mean() > 0.9


def test_a_teacher_takes_the_probed_images_scores_from_its_probe(files, inline, monkeypatch):
    read, tables, read_pixels = [], [], teaching.read_pixels
    monkeypatch.setattr(teaching, "read_pixels", lambda *given: read.append(len(given[1])) or read_pixels(*given))
    monkeypatch.setattr(search, "_MOST_PROBED", 100)

    def score_both_ways(probing, teacher, *rest):
        for each in (replace(teacher, outputs=None), teacher):
            tables.append(teaching.score_images(probing, each, *rest))
        assert read == [150, 150 - len(probing.images)]
        return tables[-1]

    monkeypatch.setattr(search, "score_images", score_both_ways)
    taught_batches(monkeypatch)
    torch.testing.assert_close(*tables, atol=1e-2, rtol=1e-2)


def test_other_images_are_scored_by_the_teacher_itself(files, inline, monkeypatch):
    write_search(120)
    Path("digits").rename("others")
    assert taught_batches(monkeypatch, data_path="others")[1] > 0


@pytest.mark.slow
def test_a_transformer_that_leads_is_trained_in_its_head_only_and_ships(inline, monkeypatch):
    needs(fetch([SMALL, TRANSFORMER])[1] is None, "the Hugging Face hub")
    monkeypatch.setattr(ranking, "_FINE_TUNING_GAIN", 1e-6)
    monkeypatch.setattr(ranking, "_UNLIKE_PHOTOGRAPHS", 1000)
    training = {"dataset": {"ref": "search.dataset"}, "trainer": {"ref": "search.trainer", "epochs": 3}}
    later = {
        "train": {"pipe_step": {"type": "FullyTrainPipeStep"}, **training},
        "export": {"pipe_step": {"type": "ExportPipeStep", "end_to_end": True}},
    }
    write_search(60, later=later, backbones=[SMALL, TRANSFORMER], sizes=[32, 112])
    run()
    probed = [each for each in trials() if each.desc["name"] == TRANSFORMER]
    assert probed[0].id == 1
    assert {each.hps["dataset.transforms"][0]["size"][0] for each in probed} == {112}
    before, after = (read_tensors(TASK / f"output/{step}/model_1.pth") for step in ("search", "train"))
    changed = {name.partition(".")[0] for name in before if not torch.allclose(before[name], after[name])}
    assert changed == {"feature_norm", "head_fc"}
    card = json.loads((TASK / "export/model.json").read_text())
    assert card["files"]["model.onnx"]["largest_difference"] < 1e-3
    assert "LVD-142M" in json.dumps(card)


@pytest.mark.slow
@pytest.mark.parametrize(("may_shrink", "sizes"), [(True, {112}), (False, set())])
def test_a_transformer_that_is_too_slow_for_every_size_is_probed_at_its_least(may_shrink, sizes, monkeypatch):
    files, failure = fetch([SMALL, TRANSFORMER])
    needs(failure is None, "the Hugging Face hub")
    monkeypatch.setattr(ranking, "_UNLIKE_PHOTOGRAPHS", 1000)
    ranked = ranking_of(files)
    list(ranked.scout([32], until=1))
    ranked._transformer_speed = ranking.Speed(work=ranked.space.cuts(TRANSFORMER, 112)[-1].work * 12, seconds=1)
    list(ranked.try_transformers([32, 160], seconds=1.1, may_shrink=may_shrink))
    assert {probed.candidate.size for probed in ranked.found if probed.candidate.is_transformer} == sizes


def test_a_handful_of_images_does_not_get_a_shallow_network_by_luck(files, inline):
    write_search(15)
    run()
    assert trials()[0].desc["depth"] >= 8


def test_halving_gives_the_better_half_another_round_also_across_an_interruption(files, inline, monkeypatch):
    monkeypatch.setattr(tuning, "FIRST_ROUND_STEPS", 3)
    monkeypatch.setattr(search, "_HOPELESS", 1000)
    trained, train = [], tuning.Halving._train

    def interrupted(self, finalist, steps, seconds):
        trained.append((str(finalist.candidate), steps))
        if len(trained) == 4:
            raise KeyboardInterrupt
        return train(self, finalist, steps, seconds)

    monkeypatch.setattr(tuning.Halving, "_train", interrupted)
    write_search(500, sizes=[16, 32], backbones=[SMALL, "mobilenetv3_small_100"], finalists=4, from_scratch=True)
    with pytest.raises(KeyboardInterrupt):
        run()
    monkeypatch.setattr(ranking.Ranking, "scout", None)  # the probes are not repeated
    run(resume=True)
    assert [steps for _, steps in trained] == [3, 3, 3, 3, 3, 6, 6]
    assert trained[3] == trained[4]
    assert trained[3][0].startswith("ConvNet")
    tuned = [each for each in trials() if each.extras["stage"] == "tuned"]
    assert [each.id for each in tuned] == [1, 2, 3, 4]
    assert tuned[0].performance["accuracy"] > 0.8


def test_without_a_network_or_a_cache_it_says_so_and_trains_from_scratch(inline, monkeypatch):
    from huggingface_hub import constants

    from vega.networks import hub, public_weights

    # No cache has this revision. Old releases of huggingface_hub cannot be given another cache once they are imported.
    monkeypatch.setitem(PUBLISHED, SMALL, replace(PUBLISHED[SMALL], revision="0" * 40))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "_download", hub._download.__wrapped__)
    monkeypatch.setattr(trial, "fetch", public_weights._fetch.__wrapped__)
    monkeypatch.setattr(tuning, "FIRST_ROUND_STEPS", 30)
    write_search(150, sizes=[16])
    run()
    (winner,) = trials()
    assert winner.desc["type"] == "ConvNet"
    assert winner.performance["accuracy"] > 0.8
    assert "cannot be fetched, so the network will train from scratch" in (TASK / "logs/pipeline.log").read_text()


@pytest.mark.parametrize(
    ("section", "keys", "message"),
    [
        ("dataset", {"image_size": 64}, "chooses the transforms itself"),
        ("model", {"model_desc": "ConvNet"}, "chooses the network itself"),
        ("trainer", {"epochs": 3}, "searches within one trial"),
        ("search_algorithm", {"objective_keys": ["accuracy", "loss"]}, "takes one metric here"),
        ("search_algorithm", {"backbones": ["mobilenet"]}, "mobilenetv2_100"),
    ],
)
def test_settings_that_it_would_ignore_are_refused(section, keys, message):
    step = write_search(30, backbones=[])
    write("", search=step | {section: step.get(section, {}) | keys})
    with pytest.raises(ConfigError, match=message):
        run()


def test_a_limit_that_nothing_meets_is_refused_before_the_task_begins():
    write_search(30, {"limits": {"parameters": 100}})
    with pytest.raises(ConfigError, match="no network meets the limits; the nearest that can be met is parameters 707"):
        run()
    assert not TASK.exists()
