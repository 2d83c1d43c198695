"""Pruning, quantization and distillation."""

import json
from pathlib import Path

import pytest
import torch
from helpers import ROOT, digits, nas, performance, problems, run, step_problems, write
from network_helpers import spec
from torch import nn

import vega
from vega.compression.inheritance import cut_weights, rank_channels
from vega.nas.sharing import calibrate
from vega.networks.channels import ChannelMap
from vega.networks.layers import DataShape
from vega.networks.quantization import InputQuantizer, quantize_weights
from vega.networks.spec import describe_layers
from vega.networks.torch_builder import build_layer
from vega.networks.weights import freeze

IMAGES = DataShape(input_shape=(3, 32, 32), num_classes=5)
FAMILIES = [
    *({"type": "ConvNet", "widths": 6, "block": block} for block in ("plain", "residual", "separable", "inverted")),
    {"type": "ConvNet", "widths": 6, "head": "flatten", "pooling": "before_norm"},
    {"type": "DartsNetwork", "init_channels": 4, "cells": {"modules": 3}},
    {
        "type": "InvertedResidualNet",
        "widths": [4, 6, 8, 8],
        "operations": ["inverted", "inverted_se", "fused", "separable"],
    },
    {"type": "MobileNetV2", "width_mult": 0.1},
    {"type": "NasBench201Network", "width": 4, "cells": 1, "edges": ["nor_conv_3x3", "skip_connect"] * 3},
    {"type": "RegNet", "depth": 4, "w0": 8, "wa": 8, "wm": 2, "group_width": 4, "se_ratio": 0.25},
    {"type": "ResNet", "depth": 20, "stages": 3, "base_channel": 4},
    {"type": "ResNet", "depth": 50, "base_channel": 2},
    {"type": "SimpleCnn"},
    {"type": "VGG", "base_channel": 2, "hidden": 8, "pooled_side": 2},
]
SMALL = {"type": "ConvNet", "stages": 2, "widths": [16, 16], "depths": 1, "head": "flatten"}
DARTS = nas({"type": "DifferentialAlgorithm"}, {"type": "NasBench201Space"}, {"width": 2, "cells": 1})
PARENT = "{local_base_path}/output/train"


def training(**trainer):
    return digits(desc=SMALL, epochs=5, optimizer={"type": "AdamW", "params": {"lr": 0.01}}, **trainer)


@pytest.mark.parametrize("desc", FAMILIES, ids=lambda desc: desc["type"])
def test_a_cut_network_is_smaller_and_computes_what_its_parent_does_without_those_channels(desc):
    torch.manual_seed(0)
    layer, whole_size = describe_layers(spec(desc), IMAGES)
    wiring, whole = ChannelMap(layer, IMAGES.input_shape), build_layer(layer, IMAGES.input_shape).double()
    inputs, norms = torch.randn(6, 3, 32, 32).double(), [m for m in whole.modules() if isinstance(m, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
        nn.init.normal_(norm.bias, mean=0.5, std=0.3)
    order = rank_channels(whole, wiring, [(inputs, torch.arange(6) % 5)], nn.CrossEntropyLoss())
    kept = {group: own[: max(1, group.width // group.unit // 2) * group.unit].sort()[0] for group, own in order.items()}

    narrow, size = describe_layers(spec(desc | {"kept_channels": [len(own) for own in kept.values()]}), IMAGES)
    cut = build_layer(narrow, IMAGES.input_shape).double()
    cut.load_state_dict(cut_weights(whole.state_dict(), wiring, kept))

    for path, wires in wiring.wirings.items():  # the parent's layers stop reading what was cut
        parts = (
            torch.isin(torch.arange(group.width), kept.get(group.root, torch.arange(group.width))).repeat_interleave(n)
            for group, n in wires.inputs
        )
        whole.get_submodule(path).register_forward_pre_hook(
            lambda _, given, mask=torch.cat(list(parts)): (given[0].movedim(1, -1) * mask).movedim(-1, 1)  # noqa: B008
        )
    torch.testing.assert_close(cut.eval()(inputs), whole.eval()(inputs))
    assert [group.width for group in ChannelMap(narrow, IMAGES.input_shape).groups] == list(map(len, kept.values()))
    assert size.macs < 0.7 * whole_size.macs
    assert size.parameters == sum(weights.numel() for weights in cut.parameters())


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_rounding_leaves_so_many_values_and_lets_gradients_through(bits):
    weights = torch.randn(3, 4000, generator=torch.Generator().manual_seed(0)).requires_grad_()
    quantized = quantize_weights(weights, bits)
    quantized.sum().backward()
    for values in (*quantized.detach(), InputQuantizer(bits)(weights.detach())):
        assert 2 ** (bits - 1) <= len(values.round(decimals=4).unique()) <= 2**bits
    assert weights.grad.eq(1).all()


@pytest.mark.slow
@pytest.mark.usefixtures("inline")
def test_the_example_halves_the_macs_and_rounds_to_four_bits_at_little_cost():
    short = {"train.trainer.epochs": 5, "tune.trainer.epochs": 3, "finish.trainer.epochs": 2}
    short |= {f"{step}.search_algorithm.trials": 6 for step in ("prune", "quantise")}
    result = vega.run(ROOT / "examples/nas/compress.yml", overrides=short, quiet=True)
    whole, cut, _, _, final = (step.models[0].performance for step in result.steps.values())
    assert all(0.3 < t.performance["macs"] / whole["macs"] <= 0.5 for t in result.steps["prune"].trials)
    assert cut["accuracy"] > 0.7  # before any fine-tuning
    assert (final["macs"], 3.5 < final["weight_bits"] <= 4) == (cut["macs"], True)
    assert final["test_accuracy"] > whole["test_accuracy"] - 0.02
    assert vega.load_model(result.best)(torch.zeros(1, 1, 8, 8)).shape == (1, 10)


@pytest.mark.slow
def test_pruning_finds_planted_dead_channels_in_a_file_written_for_vega():
    write("", train=training())
    parent = run("parent").best
    weights, desc = torch.load(parent.weights), parent.desc
    for name in (name for name in weights if name.endswith(("bn.weight", "bn.bias", ".1.weight", ".1.bias"))):
        weights[name][::2] = 0
    torch.save(weights, "dead.pth")
    step = nas({"type": "PruneEA", "codec": "PruneCodec", "policy": {"length": 464, "random_samples": 6}, "trials": 12})
    step["search_space"] = {"type": "SearchSpace", "modules": ["backbone"], "backbone": desc}
    step["trainer"] = {"callbacks": "PruneTrainerCallback", "init_model_file": "dead", "with_train": False}
    step["search_algorithm"]["objective_keys"] = ["loss", "flops"]
    write("", prune=step)
    found = run().trials
    assert found[0].desc["kept_channels"] == [16, 16]
    assert len(harmless := [t for t in found[1:] if min(t.desc["kept_channels"]) >= 8]) > 1
    assert [t.performance["loss"] for t in harmless] == pytest.approx(
        [found[0].performance["loss"]] * len(harmless), 1e-3
    )


@pytest.mark.slow
@pytest.mark.usefixtures("inline")
def test_quantisation_spends_its_spare_bits_on_the_first_layer_and_trains_quantized():
    step = nas({"type": "QuantEA", "objective_keys": "loss", "trials": 12, "policy": {"random_samples": 6}})
    step |= {"search_space": {"bit_candidates": [1, 8]}, "trainer": {"with_train": False}}
    step["search_algorithm"] |= {"mean_bits": 3}
    write("", train=training(), round=step, tune=digits(desc=None, epochs=3))
    result = run()
    searched, tuned = result.steps["round"].models[0], result.best
    assert (searched.desc["nbit_w_list"], len(result.steps["round"].trials)) == ([8, 1, 1], 2)
    assert tuned.performance["weight_bits"] == searched.performance["weight_bits"] <= 3
    assert tuned.performance["loss"] < searched.performance["loss"]


@pytest.mark.parametrize("desc", FAMILIES, ids=lambda desc: desc["type"])
def test_every_family_is_accepted_for_compression_on_the_steps_own_data(desc):
    data = {"type": "Digits", "transforms": [{"type": "Resize", "size": 32}, "ToTensor"]}
    steps = [digits(desc=desc), nas({"type": "PruneEA", "macs_ratio": 0.8})]
    assert step_problems(*(step | {"dataset": data} for step in steps), reads_data=True) == ""


def test_a_quota_that_only_the_narrowest_networks_meet_is_accepted():
    write(
        "",
        {"quota": "macs < 130000"},
        train=digits(desc=FAMILIES[10] | {"base_channel": 16}),
        cut=nas({"type": "PruneEA"}),
    )
    assert problems(reads_data=True) == []


@pytest.mark.slow
@pytest.mark.usefixtures("inline")
def test_a_regnet_is_pruned_twice_and_rounded_and_another_network_starts_afresh():
    def step(name, desc=None, **options):
        return nas({"type": name, "trials": 2, "objective_keys": "loss", **options}, desc=desc, with_train=False)

    regnet = {"type": "RegNet", "depth": 3, "w0": 16, "wa": 8, "wm": 2, "group_width": 8}
    cuts = {"cut": step("PruneEA", macs_ratio=0.4), "again": step("PruneEA", macs_ratio=0.9)}
    write("", train=digits(desc=regnet), **cuts, quantized=step("QuantEA"), other=step("QuantEA", SMALL))
    whole, cut, again, quantized, other = (step.models[0] for step in run().steps.values())
    assert (
        whole.performance["macs"] > cut.performance["macs"] > again.performance["macs"] == quantized.performance["macs"]
    )
    assert other.desc["type"] == "ConvNet"


def test_a_student_learns_from_its_teacher_alone():
    teacher = performance(training(), folder="teacher")
    folder = Path("teacher/workers/step/1")
    (folder / "desc_1.json").write_text(json.dumps(SMALL))
    vega.ClassFactory.register("trainer.loss", "blind")(lambda output, target: output.sum() * 0)
    taught = {"loss": "blind", "distill": {"teacher": str(folder / "model_1.pth")}}
    assert performance(training(**taught))["accuracy"] > teacher["accuracy"] - 0.05
    assert performance(training(loss="blind"), folder="untaught")["accuracy"] < 0.3


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([nas({"type": "PruneEA"}, desc=SMALL)], "PruneEA needs a trained model"),
        ([training(), nas({"type": "QuantEA", "mean_bits": 1})], "the fewest of `bits` is 2"),
        ([training(), nas({"type": "PruneEA", "macs_ratio": 0.001})], "out of reach: the least is 0.1"),
        ([training(), nas({"type": "PruneEA"}, desc={"type": "SimpleCnn"})], "another network than its input"),
        ([DARTS, nas({"type": "PruneEA"})], "step 's1' hands on no weights"),
        ([DARTS, training(distill={"teacher": "{local_base_path}/output/s1"})], "hands on no weights to learn from"),
        ([digits(desc=SMALL | {"kept_channels": [4]})], "needs a count for each of the 2 groups"),
        ([digits(desc=SMALL | {"kept_channels": [4, 99]})], "keeps 99 channels"),
        ([digits(desc=SMALL | {"nbit_w_list": [4]})], "needs a width for each of 3 layers"),
        ([training(distill={"teacher": PARENT})], "'train' is not an earlier step"),
        ([training(distill={"teacher": "nowhere"})], "does not exist"),
    ],
)
def test_mistakes_are_found_before_step_one(steps, message):
    assert message in step_problems(*steps, reads_data=True)


def test_calibration_leaves_frozen_norms_their_statistics():
    module = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    module[0].running_mean.fill_(3)
    freeze(module, ["0."], ())
    calibrate(module, [(torch.full((4, 2), 5.0), torch.zeros(4))])
    assert [norm.running_mean[0].item() for norm in module] == pytest.approx([3, 2], abs=1e-3)


def test_a_trained_model_is_not_compressed_on_folds():
    step = nas({"type": "PruneEA"}) | {"dataset": {"type": "Digits", "train": {"folds": 3}}}
    assert "cannot have `folds` here" in step_problems(training(), step)
