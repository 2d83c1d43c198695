"""Public networks as a family: equal to timm's, and cut or pruned with the weights that they keep."""

import copy
from dataclasses import replace

import pytest
import torch
from helpers import TASK, digits, needs, run, step_problems, write
from sklearn.datasets import load_sample_images

from vega.config.diagnostics import ConfigError
from vega.errors import InputError, SettingError
from vega.lazy import is_installed
from vega.networks.channels import ChannelMap
from vega.networks.families import IMAGENET
from vega.networks.families.backbone import Backbone
from vega.networks.inheritance import adapt_norms
from vega.networks.layers import DataShape
from vega.networks.measure import measure
from vega.networks.public_weights import fetch, load_public
from vega.networks.published import PUBLISHED
from vega.networks.torch_builder import build_layer
from vega.report.server import ReportServer
from vega.trainer import spec

SMALL, TRANSFORMER = "mobilenetv3_small_050", "vit_small_patch14_dinov2"
CONVOLUTIONAL = [name for name in PUBLISHED if name != TRANSFORMER]
SHAPE = DataShape(input_shape=(3, 64, 64), num_classes=3)


def weights(name):
    files, failure = fetch([name])
    needs(failure is None, "the Hugging Face hub")
    return files[name]


@pytest.fixture(scope="module")
def photos():
    """Crops of two photographs, of which the first 48 fit a pruned network, and the rest judge it."""
    whole = torch.stack([torch.tensor(photo) for photo in load_sample_images().images]).permute(0, 3, 1, 2) / 64 - 2
    crops = torch.nn.functional.avg_pool2d(whole, 2).unfold(2, 64, 29).unfold(3, 64, 42).permute(0, 2, 3, 1, 4, 5)
    crops = crops.flatten(0, 2)
    return crops[torch.randperm(len(crops), generator=torch.Generator().manual_seed(0))][:64]


def loaded(network, images=None, data=SHAPE):
    module = build_layer(network.layers(data.input_shape, data), data.input_shape)
    load_public(module, network, data, weights(network.name), lambda: images)
    return module.eval()


def output_of(module, path, images):
    seen = []
    module.get_submodule(path).register_forward_hook(lambda layer, inputs, output: seen.append(output.clone()))
    with torch.no_grad():
        module(images)
    return seen[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Failed to load image Python extension")
@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_outputs_equal_timms(name, photos):
    needs(is_installed("timm"), "timm")
    import timm
    from safetensors.torch import load_file

    theirs = timm.create_model(name).eval()
    theirs.load_state_dict(load_file(weights(name)))
    ours = loaded(Backbone(name=name), data=replace(SHAPE, num_classes=1000))
    with torch.no_grad():
        torch.testing.assert_close(ours(photos[:2]), theirs(photos[:2]))
    config = timm.models.get_pretrained_cfg(PUBLISHED[name].repository.removeprefix("timm/"))
    assert PUBLISHED[name].license == config.license


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Failed to load image Python extension")
def test_the_transformers_features_equal_timms_at_another_size_than_it_was_trained_on(photos):
    needs(is_installed("timm"), "timm")
    import timm
    from safetensors.torch import load_file

    theirs, images = timm.create_model(TRANSFORMER, dynamic_img_size=True).eval(), photos[:2, :, :56, :42]
    theirs.load_state_dict(load_file(weights(TRANSFORMER)))
    ours = loaded(Backbone(name=TRANSFORMER, pooling="token"), data=replace(SHAPE, input_shape=(3, 56, 42)))
    with torch.no_grad():
        torch.testing.assert_close(output_of(ours, "flatten", images), theirs(images), atol=1e-3, rtol=1e-3)
    assert PUBLISHED[TRANSFORMER].license == theirs.pretrained_cfg["license"]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        (TRANSFORMER, "width", 0.5),
        (TRANSFORMER, "max_channels", 64),
        (TRANSFORMER, "pooling", "max"),
        (SMALL, "pooling", "token"),
    ],
)
def test_keys_for_the_other_kind_of_network_are_refused(name, key, value):
    with pytest.raises(SettingError, match="transformer"):
        Backbone(name=name, **{key: value})


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("mobilenetv2_100", 3_504_872),
        ("mobilenetv3_small_100", 2_542_856),
        ("mobilenetv3_large_100", 5_483_032),
        ("efficientnet_b0", 5_288_548),
        ("regnety_002", 3_162_996),
        ("resnet18", 11_689_512),
        ("resnet50", 25_557_032),
    ],
)
def test_whole_networks_have_their_published_sizes(name, parameters):
    assert measure(Backbone(name=name).layers((3, 224, 224), IMAGENET), (3, 224, 224)).parameters == parameters


@pytest.mark.parametrize("depth", [1, 5, 11, 12])
def test_a_cut_pools_what_the_whole_network_has_at_that_layer(depth, photos):
    cut = Backbone(name=SMALL, depth=depth)
    inside = output_of(loaded(Backbone(name=SMALL)), cut.last_layer(), photos[:2])
    torch.testing.assert_close(output_of(loaded(cut), "flatten", photos[:2]), inside.mean((2, 3)))


def test_a_gray_image_gives_what_three_equal_channels_give(photos):
    cut, gray = Backbone(name=SMALL, depth=4), photos[:2, :1]
    one = output_of(loaded(cut, data=replace(SHAPE, input_shape=(1, 64, 64))), "flatten", gray)
    torch.testing.assert_close(one, output_of(loaded(cut), "flatten", gray.repeat(1, 3, 1, 1)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_pruned_layers_keep_multiples_of_8(name):
    whole = Backbone(name=name, depth=7)
    widths = [
        [group.width for group in ChannelMap(network.layers((3, 64, 64), SHAPE), (3, 64, 64)).groups]
        for network in (whole, replace(whole, width=0.7, max_channels=104))
    ]
    changed = [new for old, new in zip(*widths, strict=True) if new != old]
    assert changed
    assert all(width % 8 == 0 and width <= 104 for width in changed)


@pytest.mark.parametrize(("cutting", "most"), [({"max_channels": 72}, 0.7), ({"skip": [5]}, 0.9)])
def test_refitting_keeps_more_of_the_features_than_slicing_does(cutting, most, photos):
    whole = Backbone(name=SMALL, depth=7)
    original, part = loaded(whole), loaded(replace(whole, **cutting), photos[:48])
    sliced = build_layer(replace(whole, **cutting).layers((3, 64, 64), SHAPE), (3, 64, 64)).eval()
    state = original.state_dict()
    sliced.load_state_dict({key: state[key][tuple(map(slice, own.shape))] for key, own in sliced.state_dict().items()})
    wanted, *found = (output_of(module, "blocks.3.0", photos[48:]) for module in (original, part, sliced))
    refitted_error, sliced_error = (float((each - wanted).square().mean() / wanted.var()) for each in found)
    assert refitted_error < most * sliced_error


@pytest.mark.parametrize("name", ["regnety_002", "resnet18"])
@pytest.mark.slow
def test_networks_with_grouped_or_wide_shortcuts_inherit_too(name, photos):
    whole = Backbone(name=name, depth=5)
    wanted = output_of(loaded(whole), "flatten", photos[48:])
    found = output_of(loaded(replace(whole, max_channels=112), photos[:48]), "flatten", photos[48:])
    likeness = torch.corrcoef(torch.cat([found, wanted], 1).T)[:112, 112:].nan_to_num().amax(1)
    assert likeness.median() > 0.85


def test_adapted_norms_compute_in_training_what_the_public_ones_do_in_evaluation(photos):
    module, dark = loaded(Backbone(name=SMALL, depth=6)), photos[:16] / 4 - 1
    wanted = output_of(module, "flatten", dark)
    adapt_norms(adapted := copy.deepcopy(module), dark)
    torch.testing.assert_close(output_of(adapted, "flatten", dark), wanted, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(output_of(adapted.train(), "flatten", dark), wanted, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(output_of(module.train(), "flatten", dark), wanted, atol=0.1)


def test_only_blocks_that_add_to_their_input_can_be_skipped():
    with pytest.raises(SettingError, match=r"block 4 cannot be skipped; at this depth these can: \[3, 5, 6\]"):
        Backbone(name="mobilenetv3_small_100", depth=6, skip=[4])
    with pytest.raises(SettingError, match="is 13, but mobilenetv3_small_100 has 12 blocks"):
        Backbone(name="mobilenetv3_small_100", depth=13)


def test_the_weights_of_another_network_are_refused():
    network = Backbone(name="mobilenetv3_small_100", depth=3)
    module = build_layer(network.layers((3, 64, 64), SHAPE), (3, 64, 64))
    with pytest.raises(InputError, match="does not hold the weights of mobilenetv3_small_100"):
        load_public(module, network, SHAPE, weights(SMALL), lambda: None)


def test_a_pipeline_starts_a_pruned_cut_from_the_public_weights_and_credits_them(inline):
    desc = {"type": "Backbone", "name": SMALL, "depth": 3, "max_channels": 32}
    step = digits(desc=desc, dataset={"type": "Digits", "transforms": [{"type": "Resize", "size": 32}]})
    step["model"] |= {"pretrained": True, "freeze": "conv_stem"}
    step["trainer"] = {"max_train_steps": 1}
    write("", train=step)
    run()
    with ReportServer(TASK) as reports:
        model = reports.models("train")[0]
    public = loaded(Backbone(name=SMALL, depth=3)).conv_stem.weight
    torch.testing.assert_close(torch.load(model.weights)["conv_stem.weight"], public.sum(1, keepdim=True))
    origin = model.fitted_to["origin"]
    assert (origin["revision"], origin["license"]) == (PUBLISHED[SMALL].revision, "apache-2.0")


@pytest.mark.parametrize("name", [SMALL, "regnety_002"])
def test_a_check_prunes_public_weights_on_only_a_few_images(name, monkeypatch):
    weights(name)
    counts = []
    monkeypatch.setattr(spec, "adapt_norms", lambda module, x: counts.append(len(x)) or adapt_norms(module, x))
    desc = {"type": "Backbone", "name": name, "depth": 9, "max_channels": 96}
    step = digits(desc=desc, dataset={"type": "Digits", "transforms": [{"type": "Resize", "size": 32}]}, calibrate=True)
    step["model"]["pretrained"] = True
    assert not step_problems(step, reads_data=True)
    assert counts == [4]


def test_true_names_no_weights_for_other_networks():
    step = digits()
    step["model"]["pretrained"] = True
    write("", train=step)
    with pytest.raises(ConfigError, match="`true` suits a Backbone, Segmenter or Detector"):
        run()
