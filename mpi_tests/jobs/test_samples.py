"""Samples pair by identity, in any order, micro-batch or call."""

import pytest
import torch

from detection.faults import corrupt_output, make_scaling
from detection.models import CHANNEL_COUNT, Architecture, compute_loss
from training import TOKENS, build_network, build_sgd, compute_batch_loss
from verdicts import assert_diverged, assert_same

PERMUTATION = [5, 2, 7, 0, 3, 6, 1, 4]


@pytest.mark.parametrize("micro_batch_count", [1, 2, 8])
def test_shuffled_samples_are_the_same_data(record, golden, micro_batch_count):
    assert_same(record(build_network(), tokens=TOKENS[PERMUTATION], micro_batch_count=micro_batch_count), golden)


def test_a_fault_is_found_in_shuffled_micro_batches(record, golden):
    model = build_network()
    corrupt_output(model.layers[1].mlp.up, make_scaling(1.01))
    target = record(model, tokens=TOKENS[PERMUTATION], micro_batch_count=2)
    assert_diverged(target, golden, module="layers.1.mlp.up", direction="forward", kind="scale")


def test_two_calls_of_unequal_size_with_one_backward_pass_match_one_call(record, golden):
    def run_step(model):
        (compute_batch_loss(model, TOKENS[:3]) * 3 / 8 + compute_batch_loss(model, TOKENS[3:]) * 5 / 8).backward()
        build_sgd(model).step()

    assert_same(record(build_network(), run_step), golden)


def test_a_duplicated_sample_is_named(record, golden):
    target = record(build_network(), tokens=TOKENS[[0, 1, 2, 3, 4, 5, 6, 2]])
    assert_diverged(target, golden, "duplicate|twice", kind="input")


def test_a_missing_sample_is_named(record, golden):
    assert_diverged(record(build_network(), tokens=TOKENS[:7]), golden, "missing|lacks", kind="input")


def test_one_changed_token_is_other_data(record, golden):
    tokens = TOKENS.clone()
    tokens[3, 4] = tokens[3, 4] // 2 + 1
    assert_diverged(record(build_network(), tokens=tokens), golden, kind="input", direction="forward")


def test_images_pair_by_identity(record):
    images, labels = torch.randn(8, CHANNEL_COUNT, 10, 10), torch.arange(8)

    def run_step(model, indices):
        for micro_batch in indices:
            (compute_loss(model(images[micro_batch]), labels[micro_batch]) / len(indices)).backward()
        build_sgd(model).step()

    golden, shuffled, duplicated = (
        record(build_network(architecture=Architecture.CONVOLUTION), run_step, indices=indices)
        for indices in ([list(range(8))], [PERMUTATION[:4], PERMUTATION[4:]], [PERMUTATION[:4], PERMUTATION[:4]])
    )
    assert_same(shuffled, golden)
    assert_diverged(duplicated, golden, kind="input")
