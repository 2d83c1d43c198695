"""Pipeline files and output folders as Vega's users have them."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import TINY, digits, lines, needs, problems, run, step_problems, trials, write, write_images

import vega
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node
from vega.networks.spec import stored_layers
from vega.pipeline.load import load_pipeline
from vega.pipeline.options import Options

BASE = """
general: {backend: pytorch}
pipeline: [hpo]
hpo:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: AshaHpo, policy: {total_epochs: 50}}
  search_space:
    type: SearchSpace
    hyperparameters:
      - {key: dataset.batch_size, type: CATEGORY, range: [32, 64]}
  dataset: {type: Cifar10, common: {data_path: /cache/datasets/cifar10/}}
  model: {model_desc: {modules: [backbone], backbone: {type: ResNet, depth: 18}}}
  trainer: {type: Trainer, epochs: 1}
"""
ODDITIES = [
    "hpo.trainer.optimizer={type: Adam, params: {lr: 1e-3, momentum: 0.9}}",
    "hpo.trainer.loss={type: CrossEntropyLoss, params: {sparse: true, is_grad: false}}",
    "hpo.trainer={optim: {type: SGD, lr: 0.1}, valid_freq: 1, cuda: true, save_weight: true, warmup_epochs: 5}",
    "hpo.trainer={darts_template_file: '{default_darts_cifar10_template}', drop_path_prob: 0.2, prefetcher: true}",
    "hpo.trainer={struc_optim: {lr: 1}, net_optim: {lr: 1}, model_desc: {a: 1}, dataset: {b: 2}}",
    "hpo.trainer.lr_scheduler={type: CosineAnnealingLR, params: {T_max: 600.0}}",
    "hpo.trainer.lr_scheduler={type: StepLR, params: {step_size: 1e2, gamma: 4.0e-1}}",
    "hpo.dataset={batch_size: 64, train: {cutout_length: 16, download: false}}",
    "hpo.dataset.train.transforms=[{type: Rotate, level: 3}, {type: ToTensor}, {type: Cutout, length: 8}]",
    "hpo.pipe_step={alias: other, pretrained_folder: /cache/x}",
    "unlisted={pipe_step: {type: NoSuchStep}}",
    "general.requires=[dataclasses, 'timm==0.3.2', 'horovod>=0.19', 'torch==1.3']",
    "general={cluster: {master_ip: 192.168.0.2, slaves: [192.168.0.3]}, python_command: python3}",
    "hpo.model.pretrained_model_file=<home dir>/model.pth",
]


@pytest.mark.parametrize("oddity", ODDITIES)
def test_oddities_pass_the_check(oddity):
    Path("pipeline.yml").write_text(BASE)
    assert problems(assignments=[oddity]) == []


@pytest.mark.parametrize(
    "step",
    [
        digits(dataset={"type": "GlueDataset"}),
        digits("SearchPipeStep") | {"search_algorithm": {"type": "AutoLaneNas"}},
    ],
)
def test_other_domains_are_refused_by_name_with_a_pointer(step):
    assert "is not in this version" in (said := step_problems(step))
    assert "docs/plugins.md" in said


def test_a_transform_of_torchvision_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    said = step_problems(digits(dataset={"type": "Digits", "train": {"transforms": ["randomerasing"]}}))
    assert "transforms[0]" in said
    assert "RandomErasing comes from torchvision; run: pip install torchvision" in said


def test_a_key_that_a_search_uses_is_not_called_useless_when_a_later_step_inherits_it():
    search = digits("SearchPipeStep", desc={"type": "DartsNetwork", "init_channels": 2}, unrolled=True)
    search["search_algorithm"] = {"type": "DifferentialAlgorithm"}
    write("", nas=search, train=digits(desc=None) | {"trainer": {"ref": "nas.trainer"}})
    (warning,) = problems(severity="warning")
    assert "nas.trainer.unrolled: has an effect only in a step of the search algorithm" in warning


def test_tensorflow_is_refused_by_name_with_a_pointer():
    write(general={"backend": "t"})
    assert "TensorFlow is not supported" in problems()[0]


def test_a_python_file_is_a_pipeline_and_may_register_its_own_parts():
    Path("near.py").write_text("_ROOT = 2")
    Path("tune.py").write_text(
        "from __future__ import annotations\nimport logging, vega\nfrom near import _ROOT\nlog = logging.getLogger()\n"
        "@vega.ClassFactory.register('trainer')\ndef fit(trial): return {'accuracy': trial.hps['x'] * _ROOT}\n"
        "pipeline = ['hpo']\nhpo = dict(pipe_step=dict(type='SearchPipeStep'), trainer=dict(type='fit'),\n"
        "    search_space={'hyperparameters': [dict(key='x', type='INT', range=(1, 3))]})\n"
    )
    assert vega.run("tune.py", task_id="t", quiet=True).best_value == 6
    assert list(yaml.safe_load(Path("tasks/t/output/pipeline.yml").read_text())) == ["pipeline", "hpo", "general"]
    Path("tune.py").write_text("pipeline = []\n1 / 0")
    assert "ZeroDivisionError: division by zero (at tune.py:2)" in problems("tune.py")[0]


@pytest.mark.usefixtures("inline")
def test_a_folder_that_vega_wrote_is_trained_on_with_its_weights_if_their_order_fits():
    weights = vega.get_network(
        "ConvNet", input_shape=(1, 8, 8), **{k: v for k, v in TINY.items() if k != "type"}
    ).state_dict()
    renamed = {
        f"module.{number}.{name.rpartition('.')[2]}": value for number, (name, value) in enumerate(weights.items())
    }
    Path("old").mkdir()
    files = {
        "desc": {"modules": ["net"], "net": TINY},
        "hps": {"trainer": {"epochs": 81}},
        "performance": {"accuracy": 0.5},
    }
    for name, content in files.items():
        Path(f"old/{name}_0.json").write_text(json.dumps(content))
    Path("old/output.csv").write_text("worker_id,performance,desc\n0,{'accuracy': 0.5},{}\n")
    torch.save(renamed, "old/model_0.pth")
    step = digits(with_train=False) | {"pipe_step": {"type": "TrainPipeStep", "models_folder": "old"}}
    write("", train=step)
    torch.testing.assert_close(torch.load(run().best.weights), dict(weights))
    assert trials()[0]["id"] == 0
    tuned = digits(desc=TINY | {"num_classes": 12})
    tuned["model"] |= {"pretrained_model_file": "old/model_0.pth", "head": "fc"}
    assert step_problems(tuned, reads_data=True) == ""
    torch.save(dict(reversed(renamed.items())), "old/model_0.pth")
    assert "does not fit the network" in problems(reads_data=True)[0]


BACKBONE = {"type": "ResNet", "depth": 18, "base_channel": 2, "num_class": 10}
BACKBONE |= {"doublechannel": [0, 1, 0, 0, 1, 0, 0, 0], "downsample": [0, 0, 1, 0, 0, 0, 1, 0]}
PRUNED = {"type": "ResNetGeneral", "base_depth": 20, "stage": 3, "base_channel": 3, "encoding": [1, 0, 1]}
PRUNED |= {"chn": [1, 2, 3] * 3, "chn_node": [3, 5, 7], "base_chn": [4] * 9, "base_chn_node": [4, 4, 8, 8]}
PRUNED |= {"chn_mask": [[1, 0, 0, 0]] * 9, "chn_node_mask": [[1, 1, 1, 0]] * 4}
HEAD = {"type": "LinearClassificationHead", "base_channel": 7, "num_classes": 10}
GENOTYPE = [["sep_conv_3x3", 2, 0], ["skip_connect", 2, 1], ["max_pool_3x3", 3, 0], ["dil_conv_3x3", 3, 2]]
DARTS = {"type": "DartsNetwork", "init_channels": 2, "num_classes": 10, "search": False, "auxiliary": False}
DARTS |= {"stem": {"type": "PreOneStem", "init_channels": 2, "stem_multi": 3}, "head": {"type": HEAD["type"]}}
DARTS["cells"] = {"modules": ["normal", "reduce"]} | {
    name: {"type": f"{name.title()}Cell", "steps": 2, "concat": [2, 3], "genotype": GENOTYPE}
    for name in ("normal", "reduce")
}


@pytest.mark.usefixtures("inline")
def test_what_vegas_searches_leave_in_a_folder_is_trained():
    rounds = {str(number): {"trainer.optimizer.params.lr": rate} for number, rate in enumerate([0.03, 0.01])}
    files = {
        "desc_3": {"modules": ["backbone"], "backbone": BACKBONE},
        "desc_10": {"modules": ["backbone", "head"], "backbone": PRUNED, "head": HEAD},
        "desc_11": {"modules": ["super_network"], "super_network": DARTS},
        "desc_12": {},
        "hps_12": {"trainer": {"epochs": 3, "checkpoint_path": "/cache/pbt/12", "all_configs": rounds}},
    }
    Path("old").mkdir()
    for name, content in files.items():
        Path(f"old/{name}.json").write_text(json.dumps(content))
    step = digits(epochs=2, max_train_steps=1, max_valid_steps=1, callbacks="Rates", optimizer={"params": {"lr": 0.5}})
    step["pipe_step"]["models_folder"] = "old"
    write(RATES.replace("before_epoch(self, epoch", "after_train_step(self, index"), train=step)
    weights = {model.id: list(torch.load(model.weights).values()) for model in run().models}
    assert {number: tensors[-2].shape[1] for number, tensors in weights.items()} == {3: 8, 10: 7, 11: 8, 12: 256}
    assert [line.split()[1] for line in lines("rates")] == ["0.5"] * 6 + ["0.03", "0.01"]


TIMM_STEP = """
pipeline: [fit]
fit:
  pipe_step: {type: TrainPipeStep}
  dataset: ~
  trainer:
    callbacks: [TimmTrainerCallback, Rates]
    lazy_built: true
    epochs: 4
    model_desc: {model_name: resnet10t, pretrained: false, initial_checkpoint: '', gp: avg, drop: 0.1, bn_tf: false}
    dataset: {data_dir: images, input_size: [3, 16, 16], batch_size: 16, workers: 0, aa: rand-m9}
    optimizer: {params: {opt: rmsproptf, lr: 0.004, opt_eps: 0.001, weight_decay: 1e-5}}
    lr_scheduler: {params: {sched: step, decay_epochs: 1.5, decay_rate: 0.5, warmup_epochs: 1, warmup_lr: 1e-6}}
    loss: {type: LabelSmoothingCrossEntropy, params: {smoothing: 0.1}}
general: {plugins: [plugin.py]}
"""
RATES = """
@ClassFactory.register(ClassType.CALLBACK)
class Rates(vega.Callback):
    def before_epoch(self, epoch, logs=None):
        optimizer = self.trainer.optimizer
        values = [group[key] for key in ("lr", "weight_decay") for group in optimizer.param_groups]
        log("rates", type(optimizer).__name__, *values)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("inline")
def test_a_step_of_timms_callback_trains_timms_network_with_its_optimizer_and_schedule():
    needs(importlib.util.find_spec("timm"), "timm")
    write(RATES)
    write_images("images")
    Path("pipeline.yml").write_text(TIMM_STEP)
    (warning,) = problems(severity="warning")
    assert "pipeline.yml:11: fit.trainer.dataset.aa: is a setting of TimmTrainerCallback" in warning
    assert vega.load_model(run().task_dir).fc.out_features == 3
    assert lines("rates") == [f"RMSpropTF {rate} {rate} 1e-05 0.0" for rate in (1e-6, 0.004, 0.002, 0.001)]


@pytest.mark.slow
def test_torchvisions_networks_and_transforms_are_at_hand():
    needs(importlib.util.find_spec("torchvision"), "torchvision")
    write_images("images")
    transforms = [{"type": "Resize", "size": [16, 16]}, {"type": "Pad", "padding": 8}, "ToTensor"]
    augmented = {"transforms": [*transforms[:2], "RandAugment", "RandomGrayscale", "ToTensor", "RandomErasing"]}
    data = {"type": "ClassificationDataset", "data_path": "images", "transforms": transforms, "train": augmented}
    write("", train=digits(desc={"modules": ["net"], "net": {"type": "torchvision_resnet18"}}, dataset=data))
    best = run().best
    assert (best.performance["parameters"], best.fitted_to["input_shape"]) == (11_689_512 - 513 * 997, [3, 32, 32])


@pytest.mark.usefixtures("inline")
def test_model_0_of_an_earlier_step_is_its_best():
    later = digits("SweepPipeStep", with_train=False)
    later["pipe_step"]["matrix"] = {"trainer.seed": [1]}
    later["model"]["pretrained_model_file"] = "{local_base_path}/output/first/model_0.pth"
    write("", first=digits(max_train_steps=5), later=later)
    first, second = (step.models[0].performance["test_loss"] for step in run().steps.values())
    assert first == pytest.approx(second)


def test_flags_reach_the_data_of_a_step_for_timm():
    Path("pipeline.yml").write_text(TIMM_STEP.replace("plugin.py", ""))
    flagged = [("*.dataset.train.batch_size", Node(4))]
    (step,) = load_pipeline("pipeline.yml", Options(flagged=flagged), Diagnostics()).steps
    assert (step.section["dataset"]["type"].value, step.section["dataset"]["train"].plain()) == (
        "Imagenet",
        {"batch_size": 4},
    )


@pytest.mark.parametrize(
    ("step", "ours"),
    [
        (digits(callbacks="ModNasTrainerCallback"), "use DifferentialAlgorithm"),
        (digits(desc={"type": "ResNetMs"}), "use ResNet"),
        (digits(desc={"type": "ResNetSlim"}), "use ResNet"),
        (digits("SearchPipeStep") | {"search_space": {"type": "PruneSearchSpace"}}, "use PruneEA"),
        (digits("SearchPipeStep") | {"search_space": {"type": "BackboneNasSearchSpace"}}, "use ResNetSpace"),
        (digits(dataset={"type": "Digits", "transforms": ["TenCrop"]}), "use CenterCrop"),
    ],
)
def test_a_class_that_only_vega_has_is_refused_with_our_equivalent(step, ours):
    assert ours in (said := step_problems(step))
    assert "did you mean" not in said


@pytest.mark.parametrize(
    ("file", "hint"), [("resnet20", "Vega's model zoo"), ("resnet50-19c8e357.pth", "torchvision's resnet50")]
)
def test_a_missing_file_of_weights_to_prune_gets_a_hint_and_no_other_warning(file, hint):
    step = digits("SearchPipeStep", init_model_file=f"/cache/models/{file}", callbacks="PruneTrainerCallback")
    said = step_problems(step | {"search_algorithm": {"type": "PruneEA"}}, severity="warning")
    assert hint in said
    assert len(said.splitlines()) == 1


def test_a_plug_in_imports_networks_from_vegas_package_for_torch():
    from vega.modules.module import Module as Usual
    from vega.networks.pytorch import Module, ResNet
    from vega.networks.pytorch.losses import CrossEntropyLabelSmooth

    assert Module is Usual
    assert sum(weight.numel() for weight in ResNet(depth=18, num_class=10).parameters()) == 11_173_962
    assert CrossEntropyLabelSmooth(epsilon=0.2).label_smoothing == 0.2
    with pytest.raises(ImportError, match="ResNetSlim is Vega's, and is not in this version; use ResNet"):
        from vega.networks.pytorch.backbones import ResNetSlim  # noqa: F401


def test_the_vision_transformer_has_vegas_arguments_and_the_published_size():
    step = digits(desc={"type": "VisionTransformer", "img_size": 224, "patch_size": 4, "embed_dim": 16, "num_heads": 2})
    assert "is 224, but the images are 8 x 8" in step_problems(step, reads_data=True)
    size = stored_layers({"type": "VisionTransformer"}, {"input_shape": [3, 224, 224], "num_classes": 1000})[1]
    assert size.parameters == 86_567_656 - 768  # the class token is one vector with that of its position
