"""Equivalent forms of one model, and the module that is blamed for a fault in them."""

import pytest
import torch
from torch import nn

from detection.faults import corrupt_input_gradient, corrupt_output, make_scaling
from training import build_network, run_inference
from verdicts import assert_diverged, assert_same


class ScaledEmbedding(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * 8


class Adapter(nn.Module):
    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer
        self.lora_A = nn.Linear(base_layer.in_features, 4, bias=False)
        self.lora_B = nn.Linear(4, base_layer.out_features, bias=False)

    def forward(self, x):
        return self.base_layer(x) + self.lora_B(self.lora_A(x))


def build_adapted_network(merge_factor=None):
    model = build_network()
    mixer = model.layers[0].mixer
    adapter = Adapter(mixer.value)
    if merge_factor is None:
        mixer.value = adapter
    else:
        mixer.value.weight.data += merge_factor * adapter.lora_B.weight.data @ adapter.lora_A.weight.data
    return model


def test_a_frozen_inference_copy_matches_the_trainable_model(record):
    golden = record(build_network(), run_inference)
    frozen = build_network().requires_grad_(False).eval()
    assert_same(record(frozen, run_inference), golden)
    frozen.layers[1].mlp.down.weight[3] *= 1.5
    assert_diverged(record(frozen, run_inference), golden, module="layers.1.mlp.down", kind="parameter")


@pytest.mark.parametrize("factor", [8, 8.5])
def test_a_factor_may_move_just_outside_a_module(record, factor):
    original, port = build_network(), build_network()
    original.embedding = ScaledEmbedding.from_pretrained(original.embedding.weight, freeze=False)
    port.forward = lambda tokens: port.head(port.norm(port.layers(port.embedding(tokens) * factor)))
    (assert_same if factor == 8 else assert_diverged)(record(port), record(original))


def test_a_backward_fault_is_blamed_before_the_tied_weights_gradient(record):
    golden = record(build_network(has_tied_head=True))
    model = build_network(has_tied_head=True, uses_fused_kernels=True)
    assert_same(record(model), golden)
    model = build_network(has_tied_head=True)
    corrupt_input_gradient(model.layers[0].mlp.down, make_scaling(1.5))
    assert_diverged(record(model), golden, module="layers.0.mlp.down", direction="backward")


def test_a_head_that_lost_its_tie_diverges(record):
    model = build_network(has_tied_head=True)
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    assert_diverged(record(model), record(build_network(has_tied_head=True)), step=0)


def test_a_merged_adapter_is_not_blamed_for_a_later_fault(record):
    golden, merged = record(build_adapted_network(), run_inference), build_adapted_network(merge_factor=1)
    assert_same(record(merged, run_inference), golden)
    corrupt_output(merged.layers[1].mlp.gate, torch.relu)
    assert_diverged(record(merged, run_inference), golden, module="layers.1.mlp.gate")


def test_a_wrongly_merged_adapter_is_blamed(record):
    target, golden = (record(build_adapted_network(factor), run_inference) for factor in (2, None))
    assert assert_diverged(target, golden).first_divergence["module"].startswith("layers.0.mixer.value")
