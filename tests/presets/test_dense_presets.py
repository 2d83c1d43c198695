"""What `vega fit` and `vega init` decide for segmentation, detection and super-resolution."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from dense_helpers import noise, save, write_shapes, write_text
from helpers import lengthy_except, problems, write_images
from PIL import Image

import vega
from vega.networks.spec import stored_layers
from vega.pipeline.options import Options
from vega.presets import Request, dense
from vega.presets.layouts import dense_problem, unused_boxes
from vega.presets.pipeline_file import compose


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(dense, "fetch", lambda names: ({}, "there is no network"))


def composed(data="data", budget="10m", **flags):
    return yaml.safe_load(compose(Request(data=Path(data), **flags), Options(budget=budget), Path.cwd()).text)


def candidates(pipeline):
    return pipeline["search"]["search_space"]["hyperparameters"][0]["range"]


def test_the_layout_or_a_flag_tells_the_problem():
    def found(data="data", **flags):
        return dense_problem(Request(data=Path(data), **flags))

    write_shapes()
    with pytest.raises(vega.InputError, match="has both masks and boxes"):
        found()
    assert (found(problem="Detection"), found(ignore_value=3)) == ("detection", "segmentation")
    assert found("data/images", scale=3) == found("data/images", problem="super-resolution") == "superresolution"
    with pytest.raises(vega.InputError, match="--scale has no meaning for detection"):
        found(problem="detection", scale=2)
    Path("data/masks").rename("masks")
    assert found() == "detection"
    shutil.rmtree("data/labels")
    Path("masks").rename("data/masks")
    assert found() == "segmentation"


def test_class_folders_stay_classes_whatever_their_names_or_captions():
    write_images("photos", count=2)
    for old, new in (("red", "mask"), ("green", "LR"), ("blue", "HR")):
        Path("photos", old).rename(Path("photos", new))
        write_text(f"photos/{new}/0.txt", "a caption")
    assert dense_problem(request := Request(data=Path("photos"))) is None
    assert not unused_boxes(request)
    write_text("photos/HR/0.txt", "0 .5 .5 .1 .1")
    assert dense_problem(request) is None
    assert "--problem detection learns those" in unused_boxes(request)[0]


def test_a_loose_limit_of_latency_leaves_the_size_alone_and_map50_can_be_the_metric(offline):
    write_shapes()
    pipeline = composed(problem="detection", max_latency="1s", max_parameters="18k", metric="mAP50")
    assert pipeline["search"]["dataset"]["image_size"] == [96, 96]
    assert not problems(pipeline, strict=True)


@pytest.mark.parametrize(
    ("flags", "outputs"),
    [({"problem": "segmentation"}, 3), ({"problem": "detection"}, 2), ({"data": "data/images", "scale": 3}, 27)],
    ids=str,
)
def test_every_candidate_keeps_the_limit_and_a_limit_that_nothing_meets_is_refused(offline, flags, outputs):
    write_shapes()
    pipeline = composed(max_parameters="20k", **flags)
    data = {"input_shape": [3, 64, 64], "num_classes": outputs}
    sizes = [stored_layers(desc, data)[1].parameters for desc in candidates(pipeline)]
    assert (len(sizes) > 1, 4000 < max(sizes) <= 20_000, "model" in pipeline["search"]) == (True, True, False)
    assert not problems(pipeline, strict=True)
    with pytest.raises(vega.InputError, match=r"the nearest that can be met is parameters \d+$"):
        composed(max_parameters=100, **flags)


@pytest.mark.parametrize(("stripe", "reduction"), [(400, 2), (3, None)])
def test_large_images_are_reduced_only_if_their_masks_have_no_fine_detail(offline, stripe, reduction):
    for number in range(4):
        save(f"data/images/{number}.jpg", Image.fromarray(noise(number)).resize((800, 600)))
        save(f"data/masks/{number}.png", np.tile(np.arange(800) // stripe % 2, (600, 1)).astype(np.uint8))
    assert composed()["search"]["dataset"].get("reduction") == reduction


@pytest.mark.parametrize(
    ("mask", "mirror"),
    [
        (lambda rows, columns: (rows + columns) // 2 % 2, "both"),
        (lambda rows, columns: rows // 16, "horizontal"),
        (lambda rows, columns: columns // 16, "none"),
    ],
)
def test_mirroring_and_zoom_follow_from_where_the_classes_lie(offline, mask, mirror):
    for number in range(8):
        save(f"data/images/{number}.png", noise(number, 32, 32))
        save(f"data/masks/{number}.png", mask(*np.indices((32, 32))).astype(np.uint8))
    dataset = composed(budget="1m")["search"]["dataset"]
    assert (dataset["mirror"], dataset.get("zoom")) == (mirror, [1, 1] if mirror == "both" else None)


def test_a_decoder_at_the_full_resolution_competes_where_it_costs_about_as_much(offline):
    for number in range(8):
        save(f"data/images/{number}.png", Image.fromarray(noise(number)).resize((160, 160)).convert("L"))
        save(f"data/masks/{number}.png", (np.indices((160, 160)).sum(0) // 2 % 2).astype(np.uint8))
    first, *others = candidates(composed(budget="10m", max_parameters="950k"))
    assert min(first["levels"]) > min(others[0]["levels"])


@pytest.mark.slow
@pytest.mark.parametrize("problem", lengthy_except("detection", ["segmentation", "detection"]))
def test_fit_starts_from_public_weights_and_keeps_the_limits(problem):
    write_shapes(count=40)
    result = vega.fit("data", problem=problem, budget="30s", max_size="60kB", max_latency="20ms", quiet=True)
    assert (result.size <= 60_000, result.latency <= 20, result.score > 0.3) == (True, True, True)
    assert "timm/mobilenetv3_small_100" in result.report.read_text()
