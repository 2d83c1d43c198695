"""Published weights bring the mean, deviation and size of their images."""

import hashlib
import http.server
import importlib.util
import json
import threading
from pathlib import Path

import pytest
import torch
from helpers import TASK, TINY, digits, needs, run, step_problems, write, write_images
from safetensors.torch import save, save_file

import vega
from vega.compat.inference import class_numbers
from vega.networks import hub
from vega.testing.trainers import finished, one_trial

FOLDER = {"type": "ClassificationDataset", "data_path": "data", "batch_size": 8}
NETWORK = TINY | {"head": "average"}
MEAN, STD = [0.1, 0.2, 0.3], [0.4, 0.5, 0.6]
TIMMS = {"pretrained_cfg": {"mean": MEAN, "std": STD, "input_size": [3, 12, 10]}}


def weights():
    settings = {key: value for key, value in NETWORK.items() if key != "type"}
    return vega.get_network("ConvNet", input_shape=(3, 12, 10), num_classes=3, **settings).state_dict()


def publish(name="config.json", config=TIMMS):
    Path("published").mkdir()
    save_file(weights(), "published/model.safetensors")
    Path("published", name).write_text(json.dumps(config))


def tuning(pretrained="published", dataset=FOLDER, desc=NETWORK):
    step = digits(desc=desc, dataset=dataset, max_train_steps=1)
    step["model"]["pretrained"] = pretrained
    return step


def scaling(fitted_to):
    last = fitted_to["preprocessing"]["transforms"][-1]
    return fitted_to["input_shape"], last.get("mean"), last.get("std")


def scaling_after(step):
    return scaling(finished(one_trial(step)[0]).fitted_to)


@pytest.mark.parametrize(
    ("name", "config", "shape"),
    [
        ("config.json", TIMMS, [3, 12, 10]),
        ("config.json", TIMMS["pretrained_cfg"], [3, 12, 10]),
        (
            "preprocessor_config.json",
            {"size": {"shortest_edge": 20}, "crop_size": {"height": 12, "width": 10}},
            [3, 12, 10],
        ),
        ("preprocessor_config.json", {"size": 9, "crop_size": 4, "do_center_crop": False}, [3, 9, 9]),
    ],
)
def test_published_settings_are_the_defaults(name, config, shape):
    write_images("data", 5)
    publish(name, config | {"image_mean": MEAN, "image_std": STD})
    assert scaling_after(tuning()) == (shape, MEAN, STD)


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (FOLDER | {"image_size": 8}, ([3, 8, 8], MEAN, STD)),
        (FOLDER | {"transforms": [{"type": "Resize", "size": 6}]}, ([3, 6, 6], None, None)),
        (FOLDER | {"type": "Imagenet"}, ([3, 12, 10], MEAN, STD)),
        ({"type": "Digits"}, ([3, 12, 10], MEAN, STD)),
    ],
)
def test_the_file_overrules_them_and_grey_images_get_three_channels(dataset, expected):
    write_images("data", 5)
    publish()
    assert scaling_after(tuning(dataset=dataset)) == expected


@pytest.mark.slow
def test_later_steps_keep_them():
    write_images("data", 5)
    publish()
    later = {"pipe_step": {"type": "TrainPipeStep"}, "dataset": FOLDER, "trainer": {"max_train_steps": 1}}
    write("", first=tuning(), smaller=later | {"dataset": FOLDER | {"image_size": 8}}, last=later)
    run()
    stored = [next(TASK.glob(f"output/{step}/desc_*.json")) for step in ("first", "smaller", "last")]
    found = [scaling(json.loads(path.read_text())["fitted_to"]) for path in stored]
    assert found == [(shape, MEAN, STD) for shape in ([3, 12, 10], [3, 8, 8], [3, 8, 8])]


def test_a_damaged_configuration_is_named():
    write_images("data", 5)
    publish(config={"mean": MEAN, "std": [0, 1, 1]})
    assert "config.json: std: input should be greater than 0" in step_problems(tuning(), reads_data=True)
    Path("published/config.json").write_text('{"mean": [NaN], "std": [1]}')
    assert "config.json: mean: input should be a finite number" in step_problems(tuning(), reads_data=True)
    Path("published/config.json").write_text("{")
    assert "config.json cannot be read as JSON" in step_problems(tuning(), reads_data=True)


@pytest.fixture
def own_hub(monkeypatch):
    """Serves one model on loopback, since no test can move a revision on the real hub. Empty, it is out of reach."""
    needs(importlib.util.find_spec("huggingface_hub"), "huggingface_hub")
    from huggingface_hub import constants, file_download

    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = files.get(self.path.rpartition("/")[2])
            self.send_response(200 if content else 404 if files else 403)
            if files:
                self.send_header("X-Repo-Commit", hashlib.sha1(files["model.safetensors"]).hexdigest())
                self.send_header(
                    *(("ETag", hashlib.sha1(content).hexdigest()) if content else ("X-Error-Code", "EntryNotFound"))
                )
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()
            return content or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # older versions keep a copy in the second
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert file_download.hf_hub_url("owner/name", "file").startswith(address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield files
        server.shutdown()


def test_a_cached_model_follows_its_revision_and_works_without_the_hub(own_hub):
    def in_a_new_process(name):
        hub._download.cache_clear()
        return hub.find_weights(name).read_bytes()

    write_images("data", 5)
    own_hub["model.safetensors"] = first = save(weights())
    assert in_a_new_process("owner/name") == first
    own_hub.update({"model.safetensors": (second := save(weights())), "config.json": json.dumps(TIMMS).encode()})
    assert in_a_new_process("owner/name") == second != first
    assert scaling_after(tuning("hf-hub:owner/name")) == ([3, 12, 10], MEAN, STD)
    own_hub.clear()
    assert in_a_new_process("owner/name") == second
    with pytest.raises(vega.InputError, match="cannot be had from Hugging Face"):
        in_a_new_process("owner/other")


@pytest.mark.slow
def test_real_weights_by_name():
    needs(importlib.util.find_spec("huggingface_hub"), "huggingface_hub")
    write_images("data", 3)
    step = tuning("hf-hub:timm/resnet18.a1_in1k", FOLDER | {"batch_size": 2}, {"type": "resnet18"})
    assert scaling_after(step) == ([3, 224, 224], [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


class Probe(torch.nn.Module):
    """Notes what it is given."""

    given = None

    def __init__(self, **settings):
        super().__init__()
        self.scores = torch.nn.Parameter(torch.zeros(2))

    def forward(self, images):
        Probe.given = images
        return self.scores.expand(len(images), 2)


@pytest.mark.parametrize(
    ("described", "config", "shape", "value"),
    [
        ({}, {}, (3, 16, 20), 0.2),
        ({"in_channels": 1, "img_size": 6}, {}, (1, 6, 6), 0.2),
        (
            {"fitted_to": {"input_shape": [1, 5, 7], "num_classes": 2, "preprocessing": {"classes": ["a", "b"]}}},
            {},
            (1, 5, 7),
            0.2,
        ),
        ({}, TIMMS, (3, 12, 10), 0.25),
        ({"dataset": {"type": "ClassificationDataset", "image_size": 9}}, {}, (3, 9, 9), -0.6),
        ({"dataset": {"type": "Cifar10"}}, {}, (3, 32, 32), -1.18),
        ({"dataset": {"type": "Digits"}}, {}, (1, 16, 20), -0.28),
    ],
)
def test_inference_uses_what_the_description_and_the_weights_say(described, config, shape, value):
    from PIL import Image

    vega.ClassFactory.register_cls(Probe, "network", "Probe")
    Image.new("RGB", (20, 16), (51, 51, 51)).save("grey.png")
    save_file(Probe().state_dict(), "model.safetensors")
    Path("config.json").write_text(json.dumps(config))
    Path("desc.json").write_text(json.dumps({"type": "Probe", **described}))
    warnings = []
    assert len(class_numbers(Path("desc.json"), Path("model.safetensors"), Path("grey.png"), warnings.append)) == 1
    assert Probe.given.shape[1:] == shape
    assert Probe.given[0, 0].unique().tolist() == pytest.approx([value], abs=0.01)
    assert bool(warnings) == (value == 0.2)
