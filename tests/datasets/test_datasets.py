import functools
import http.server
import os
import pickle
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write_idx
from PIL import Image
from sklearn.datasets import load_digits

import vega
from vega.config.diagnostics import Diagnostics, raising
from vega.config.node import Node
from vega.datasets import augmentations, transforms, worker_choice
from vega.datasets.loaders import ArrayLoader, make_loader
from vega.datasets.new_data import read_inputs
from vega.datasets.plan import plan_data
from vega.datasets.published import Cifar10, Cifar100, Digits, FashionMnist, Mnist
from vega.datasets.splits import Data, SourceCache
from vega.storage.files import file_digest

dataset = vega.ClassFactory.register(vega.ClassType.DATASET)


def data_of(type="Digits", **section):
    with raising() as diagnostics:
        plan = plan_data(Node.of({"type": type, **section}), diagnostics)
    return Data(plan, SourceCache())


def indices(split):
    return set(split.parts[0].indices.tolist())


def epoch(split, number=0, training=True, seed=1):
    loader = make_loader(split, training=training, seed=seed)
    loader.set_epoch(number)
    batches = list(loader)
    assert len(batches) == len(loader)
    return torch.cat([batch[0] for batch in batches]), torch.cat([batch[1] for batch in batches])


def test_digits_are_scikit_learns():
    images, labels = Digits().read("train")
    assert np.array_equal(np.rint(images.reshape(-1, 64) / 255 * 16), load_digits().data)
    assert np.array_equal(labels, load_digits().target)


def test_splits_are_disjoint_stratified_and_the_same_for_any_portion():
    data, half = data_of(), data_of(common={"train_portion": 0.5})
    assert [len(split) for split in (data.train, data.val, data.test, data.refit, half.train)] == [
        1293,
        144,
        360,
        1437,
        718,
    ]
    assert len(indices(data.train) | indices(data.val) | indices(data.test)) == 1797
    assert indices(half.test) == indices(data.test)
    assert indices(half.train) < indices(data.train)
    assert set(np.bincount(epoch(data.val, training=False)[1])) == {14, 15}


@pytest.mark.parametrize(("folder", "zipped"), [("d", False), ("d", True), ("d/MNIST/raw", True), ("d/raw", False)])
def test_idx_layouts(folder, zipped):
    write_idx(folder, zipped=zipped)
    images, labels = Mnist(data_path="d").read("test")
    assert images.shape == (20, 1, 28, 28)
    assert np.array_equal(images.min((1, 2, 3)) // 25, labels)


def test_validation_never_comes_from_the_test_files():
    write_idx("d")
    for path in Path("d").glob("t10k*"):
        path.unlink()
    data = data_of("Mnist", data_path="d")
    assert (len(data.train), len(data.val)) == (54, 6)
    with pytest.raises(vega.ConfigError, match="has no t10k-images"):
        len(data.test)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-5], "cut short"),
        (lambda data: b"<html>" + data, "not an idx file"),
        (lambda data: data[:4] + b"\xff" * 12, "over 4 GiB"),
        (lambda data: data[:7] + b"\x01" + data[8 : 16 + 784], "has 1 images, but"),
        (lambda data: b"\x1f\x8b" + data, "cannot read"),
    ],
)
def test_damaged_idx_files_are_named(damage, message):
    write_idx("d")
    path = Path("d/train-images-idx3-ubyte")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(vega.InputError, match=message) as caught:
        Mnist(data_path="d").read("train")
    assert path.name in str(caught.value)


@pytest.fixture
def served():
    Path("www").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path("www").absolute())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_download_checks_checksums(served, monkeypatch):
    write_idx("www", zipped=True)
    monkeypatch.setattr(FashionMnist, "url", served)
    with pytest.raises(vega.InputError, match="has the MD5 checksum"):
        FashionMnist(data_path="d", download=True).read("train")
    assert list(Path("d/FashionMNIST/raw").iterdir()) == []
    monkeypatch.setattr(FashionMnist, "checksums", {p.stem: file_digest(p, "md5") for p in Path("www").iterdir()})
    assert len(FashionMnist(data_path="d", download=True).read("train")[1]) == 60
    assert len(FashionMnist(data_path="d").read("train")[1]) == 60


def write_cifar(cls, root, protocol=2):
    folder = Path(root, cls.folder)
    folder.mkdir(parents=True)
    pixels = np.repeat(np.array([[1, 2, 3]] * 4, np.uint8), 1024, axis=1)
    for name in cls.files["train"] + cls.files["test"]:
        (folder / name).write_bytes(pickle.dumps({b"data": pixels, cls.label_key.encode(): [0, 1, 2, 9]}, protocol))
    return folder


@pytest.mark.parametrize(("cls", "protocol", "count"), [(Cifar10, 2, 20), (Cifar100, 5, 4)])
def test_cifar(cls, protocol, count, served, monkeypatch):
    with tarfile.open("www/c.tar.gz", "w:gz") as archive:
        archive.add(write_cifar(cls, "made", protocol), cls.folder)
    monkeypatch.setattr(cls, "url", served + "c.tar.gz")
    monkeypatch.setattr(cls, "checksum", file_digest(Path("www/c.tar.gz"), "md5"))
    images, labels = cls(data_path="d", download=True).read("train")
    assert images.shape == (count, 3, 32, 32)
    assert (images[0, :, 5, 7].tolist(), labels[3]) == ([1, 2, 3], 9)


def test_cifars_pickles_cannot_run_code():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    (write_cifar(Cifar10, "d") / "test_batch").write_bytes(pickle.dumps({"data": Payload()}))
    with pytest.raises(vega.InputError, match=r"test_batch is not a Cifar10 batch: it asks to run posix\.mkdir"):
        Cifar10(data_path="d").read("test")
    assert not Path("ran").exists()


IMAGE = torch.arange(1, 17, dtype=torch.uint8).view(1, 1, 4, 4)


def applied(transform, *uniform, image=IMAGE):
    return transform(image, torch.tensor([uniform]))[0, 0].tolist()


def test_transforms_by_hand():
    rows = IMAGE[0, 0].tolist()
    assert applied(augmentations.RandomCrop(size=2, padding=1), 0.0, 0.99) == [[0, 0], [4, 0]]
    assert applied(augmentations.RandomCrop(size=2, padding=1, padding_mode="reflect"), 0.0, 0.0) == [[6, 5], [2, 1]]
    assert applied(augmentations.RandomHorizontalFlip(), 0.1) == [row[::-1] for row in rows]
    assert applied(augmentations.RandomHorizontalFlip(), 0.9) == rows
    assert applied(augmentations.RandomVerticalFlip(), 0.1) == rows[::-1]
    assert applied(augmentations.Cutout(length=1), 0.5, 0.5)[1:3] == [[5, 0, 0, 8], [9, 0, 0, 12]]
    assert applied(augmentations.RandomRotation(degrees=(90, 90)), *[0.5] * 5) == np.rot90(rows, -1).tolist()
    assert applied(augmentations.RandomAffine(translate=(0.25, 0)), 0.5, 0.5, 0.5, 1.0, 0.5)[0] == [0, 1, 2, 3]
    left_then_still = [1.0] * 36 + [0.5] * 36
    assert applied(augmentations.RandomWarp(strength=0.25, fill=7), *left_then_still)[0] == [2, 3, 4, 7]
    assert applied(transforms.CenterCrop(size=2)) == [[6, 7], [10, 11]]
    assert applied(transforms.Normalize(mean=[0.2], std=0.5), image=IMAGE * 0 + 255)[0] == pytest.approx([1.6] * 4)
    assert transforms.Resize(size=2)(torch.zeros(1, 1, 4, 8), None).shape == (1, 1, 2, 4)


AUGMENTED = [{"type": "RandomCrop", "size": 8, "padding": 2}, "ToTensor", {"type": "Normalize", "mean": 0.5, "std": 2}]


def test_an_items_fate_depends_on_seed_and_epoch_but_not_on_its_batch():
    small, large = (
        data_of(train={"transforms": AUGMENTED, "batch_size": n, "drop_last": False}).train for n in (7, 500)
    )
    assert torch.equal(epoch(small)[0], epoch(large)[0])
    assert not torch.equal(epoch(small)[1], epoch(small, 1)[1])
    assert not torch.equal(epoch(small)[1], epoch(small, seed=2)[1])


@pytest.mark.parametrize("where", ["train", "common"])
def test_evaluation_sees_every_item_unaugmented_but_scaled_as_in_training(where):
    data = data_of(**{where: {"transforms": AUGMENTED, "batch_size": 100, "drop_last": True}})
    raw = torch.from_numpy(Digits().read("train")[0][sorted(indices(data.test))])
    assert torch.allclose(epoch(data.test, training=False)[0], (raw / 255 - 0.5) / 2)


def test_a_users_transform_gets_pictures_then_tensors_and_is_seeded():
    seen = []

    @vega.ClassFactory.register(vega.ClassType.TRANSFORM)
    def jitter(image, amount: float = 0.0):
        seen.append(type(image))
        return image + amount * np.random.rand() if amount else image

    split = data_of(
        train={"train_portion": 0.05, "transforms": ["jitter", "ToTensor", {"type": "jitter", "amount": 1}]}
    ).train
    assert torch.equal(epoch(split)[0], epoch(split)[0])
    assert set(seen) == {Image.Image, torch.Tensor}


class Numbers(torch.utils.data.Dataset):
    def __init__(self, start=0, count=50):
        self.start, self.count = start, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.array([self.start + index, np.random.rand()]), index % 2


def test_a_plain_dataset_is_split_for_the_user_and_loads_alike_in_loader_workers():
    dataset(Numbers)
    data, parallel = data_of("Numbers", batch_size=4), data_of("Numbers", batch_size=4, num_workers=2)
    assert (len(data.train), len(data.val), len(data.test), data.num_classes) == (36, 4, 10, 2)
    assert torch.equal(epoch(data.train)[0], epoch(parallel.train)[0])


def test_loader_workers_that_start_within_an_epoch_change_no_batch_and_no_dropout(monkeypatch):
    class Located(Numbers):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], int(torch.utils.data.get_worker_info() is not None)

    def read(workers):
        loader = make_loader(data_of("Located", batch_size=4, num_workers=workers).train, training=True)
        return [torch.cat(column) for column in zip(*((*batch, torch.rand(1)) for batch in loader), strict=True)]

    dataset(Located)
    monkeypatch.setattr(worker_choice, "_TIMED_SECONDS", 0)
    monkeypatch.setattr(worker_choice, "_WORTHWHILE", 0)
    (inputs, _, draws), (auto_inputs, in_worker, auto_draws) = read(0), read("auto")
    assert in_worker.tolist() == [0] * 24 + [1] * 12
    assert torch.equal(inputs, auto_inputs)
    assert torch.equal(draws, auto_draws)


def test_a_dataset_with_a_mode_brings_its_own_splits_unless_they_are_the_same():
    vega.ClassFactory.register_cls(lambda mode: Numbers({"train": 0, "val": 100, "test": 200}[mode]), "dataset", "Own")
    vega.ClassFactory.register_cls(lambda mode: Numbers(200 if mode == "test" else 0), "dataset", "Same")
    own, same = data_of("Own"), data_of("Same")
    assert (len(own.train), len(own.refit), epoch(own.val, training=False)[0][0, 0]) == (50, 100, 100)
    assert (len(same.train), len(same.val), len(same.test)) == (45, 5, 50)


@pytest.mark.parametrize(
    ("maker", "section"),
    [
        (lambda mode: Numbers(0 if mode == "train" else 200), {}),
        (lambda train: Numbers(0 if train else 200), {}),
        (lambda start=0, mode="RGB": Numbers(start if mode == "L" else None), {"mode": "L", "test": {"start": 200}}),
    ],
)
def test_a_dataset_with_only_a_test_split_never_validates_on_it(maker, section):
    vega.ClassFactory.register_cls(maker, "dataset", "Two")
    data = data_of("Two", **section)
    assert (len(data.train), len(data.val)) == (45, 5)
    assert epoch(data.val, training=False)[0][:, 0].max() < 50 < epoch(data.test, training=False)[0][:, 0].min()


def test_a_missing_mode_is_named_and_classes_may_be_an_array():
    named = type("Named", (Numbers,), {"classes": np.array(["a", "b", "c"])})
    vega.ClassFactory.register_cls(lambda mode: {"train": named()}[mode], "dataset", "One")
    assert data_of("One").num_classes == 3
    with pytest.raises(vega.ConfigError, match=r"with mode 'val': KeyError.*splits = \('train', 'test'\)"):
        len(data_of("One").val)


def test_a_tensor_dataset_takes_the_fast_path():
    vega.ClassFactory.register_cls(
        lambda: torch.utils.data.TensorDataset(torch.randn(40, 3), torch.randn(40)), "dataset", "T"
    )
    assert isinstance(make_loader(data_of("T").train, training=True), ArrayLoader)
    assert torch.equal(epoch(data_of("T").train)[0], epoch(data_of("T").train)[0])


def test_a_dataset_written_for_vega():
    from vega.common import ConfigSerializable
    from vega.datasets.common.dataset import Dataset

    class Common(ConfigSerializable):
        shade = 255
        batch_size = 5

    class Settings(ConfigSerializable):
        common = Common

    @dataset
    class Grey(Dataset):
        config = Settings()
        splits = ("train",)

        def __len__(self):
            return 30

        def __getitem__(self, index):
            return self.transforms(Image.new("L", (4, 4), self.args.shade)), index % 3

    data = data_of("Grey", common={"shade": 51}, train={"transforms": [{"type": "Resize", "size": 2}, "ToTensor"]})
    inputs, _ = make_loader(data.val, training=False).sample()
    assert torch.allclose(inputs, torch.full((2, 1, 2, 2), 0.2))
    assert (data.train.plan.settings.batch_size, Common.shade) == (5, 255)


def test_doubles_become_floats_and_a_sample_may_exceed_a_batch():
    @dataset
    def Doubles():
        return torch.utils.data.TensorDataset(torch.rand(100, 3).double(), torch.arange(100) % 2)

    inputs, _ = make_loader(data_of("Doubles", batch_size=4).train, training=False).sample(9)
    assert (inputs.dtype, len(inputs)) == (torch.float32, 9)


class Declares(torch.utils.data.TensorDataset):
    def __init__(self, problem="tsp", preprocessor="words", mode="train"):
        self.got, self.preprocessor = {"problem": problem}, preprocessor
        super().__init__(torch.randn(20, 2), torch.arange(20) % 2)

    def __getitem__(self, index):
        return super().__getitem__(index)


class TakesAnything(vega.Dataset):
    def dataset_init(self):
        self.got, self.preprocessor = self.args, str.lower

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.randn(2), index % 2


class Configured(TakesAnything):
    class config:
        common = {"problem": "tsp"}


@pytest.mark.parametrize(
    ("dataset", "keys", "warnings"),
    [
        (Declares, {"problem": "knapsack"}, 0),
        (Declares, {"problem": "regression"}, 0),
        (Configured, {"problem": "regression"}, 0),
        (TakesAnything, {"problem": {"cities": 5}}, 1),
        (TakesAnything, {"problem": "knapsack", "problems": 3}, 1),
    ],
)
def test_a_users_own_problem_and_preprocessor_stay_its_own(dataset, keys, warnings):
    vega.ClassFactory.register_cls(dataset, vega.ClassType.DATASET, "Own")
    diagnostics = Diagnostics()
    plan = plan_data(Node.of({"type": "Own", **keys, "test": {"problem": "other"}}), diagnostics)
    assert (plan.problem, len(diagnostics.problems)) == (None, warnings)
    data = Data(plan.for_model({"kind": "criteo", "buckets": 7}, diagnostics, keep_transforms=True), SourceCache())
    train, test = (split.parts[0].source.dataset for split in (data.train, data.test))
    assert {key: train.got[key] for key in keys} == keys
    assert test.got["problem"] == "other"
    assert test.preprocessor == train.preprocessor in ("words", str.lower)
    assert data.preprocessing == {}


def test_a_data_set_that_takes_any_key_can_still_state_its_problem():
    vega.ClassFactory.register_cls(TakesAnything, vega.ClassType.DATASET, "Own")
    assert plan_data(Node.of({"type": "Own", "problem": "regression"}), Diagnostics()).problem.target == "quantity"


def test_ready_inputs_need_no_preprocessor():
    inputs = np.ones((2, 3), np.float32)
    ((_, read),) = read_inputs([inputs], {"preprocessing": {"kind": "a user's note"}}, "model.json")
    assert read.tolist() == inputs.tolist()
