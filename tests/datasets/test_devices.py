"""What a CPU can show of the code for GPUs. The `meta` device stands for one whose values the host cannot read."""

import pytest
import torch
from helpers import digits, one_trial, performance

import vega
from vega.networks.quantization import InputQuantizer


def choices_of_kernels():
    cudnn, deterministic = torch.backends.cudnn, torch.are_deterministic_algorithms_enabled()
    return deterministic, cudnn.benchmark, cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (False, True, True, False)),
        ({"deterministic": True, "tf32": False}, (True, False, False, False)),
        ({"cudnn_benchmark": False, "tf32": True}, (False, False, True, True)),
    ],
)
def test_the_choice_of_kernels_holds_for_one_trial(settings, expected, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    seen, before = [], choices_of_kernels()

    @vega.ClassFactory.register("trainer.callback")
    class Watch(vega.Callback):
        def before_train_step(self, index, logs=None):
            seen.append(choices_of_kernels())

    performance(digits(max_train_steps=1, callbacks="Watch", **settings))
    assert (seen, choices_of_kernels()) == ([expected], before)


def test_a_latency_names_its_device_and_is_never_taken_on_another(monkeypatch):
    assert one_trial(digits(max_train_steps=1, calc_latency=True))[0].notes["latency_device"] == "CPU"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    ending, epochs = one_trial(digits() | {"evaluator": {"host_evaluator": {"latency_device": "GPU"}}})
    assert ("torch finds no GPU" in ending.error, epochs) == (True, {})


def test_a_quantized_layer_reads_no_value_back_from_its_device():
    features = torch.ones(4, 3, device="meta", requires_grad=True)
    InputQuantizer(4).to("meta")(features).sum().backward()
    assert features.grad.shape == (4, 3)


@pytest.mark.parametrize("bits", [1, 4, 8])
@pytest.mark.parametrize("seen", ["nothing", "one sign", "both signs"])
def test_a_quantized_layer_rounds_on_a_device_as_on_the_cpu(bits, seen):
    torch.manual_seed(0)
    rounding, features = InputQuantizer(bits), (3 * torch.randn(50, 20)).requires_grad_()
    if seen != "nothing":
        rounding(torch.rand(8, 20) - 0.4 * (seen == "both signs"))
    outputs = rounding.eval()(features), rounding._quantize_on_device(features)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), features) for output in outputs))
