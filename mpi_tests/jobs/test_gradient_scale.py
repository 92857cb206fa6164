"""A factor on the backward pass is decided by its outcome, however scaling and clipping are written."""

import pytest
import torch
from torch import nn

from training import LEARNING_RATE, build_network, build_sgd, compute_batch_loss, record_run, scale_gradients
from verdicts import assert_diverged, assert_same

MAX_NORM = 0.05


def clip_by_utility(model):
    assert nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM) > 2 * MAX_NORM


def clip_in_two_calls(model):
    total_norm = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    nn.utils.clip_grads_with_norm_(model.parameters(), MAX_NORM, total_norm)


def clip_by_sum_of_squares(model, max_norm=MAX_NORM):
    total_norm = sum(parameter.grad.square().sum() for parameter in model.parameters()).sqrt()
    scale_gradients(model, max_norm / (total_norm + 1e-6))


def clip_out_of_place(model):
    total_norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    for parameter in model.parameters():
        parameter.grad = parameter.grad * (MAX_NORM / (total_norm + 1e-6))


def train_with_scaler(model, scale, is_fused=False, process_gradients=None):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, fused=is_fused)
    scaler.scale(compute_batch_loss(model)).backward()
    if process_gradients:
        process_gradients(model, lambda: scaler.unscale_(optimizer))
    scaler.step(optimizer)
    scaler.update()


@pytest.fixture(scope="module")
def clipped_golden(tmp_path_factory):
    return record_run(tmp_path_factory.mktemp("clipped"), build_network(), process_gradients=clip_by_utility)


@pytest.mark.parametrize("factor", [2, 0.37])
def test_a_loss_factor_that_is_divided_out_of_the_gradients_is_harmless(record, golden, factor):
    target = record(
        build_network(), loss_factor=factor, process_gradients=lambda model: scale_gradients(model, 1 / factor)
    )
    assert_same(target, golden)


@pytest.mark.parametrize("micro_batch_count, factor", [(1, 1.03), (2, 2), (1, -1)])
def test_a_loss_factor_that_stays_is_reported_as_the_losses(record, golden, micro_batch_count, factor):
    target = record(build_network(), micro_batch_count=micro_batch_count, loss_factor=factor)
    assert_diverged(target, golden, "loss", module="", direction="backward", kind="scale")


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_grad_scalers_scale_is_harmless(record, golden, is_fused):
    target = record(build_network(), train_with_scaler, scale=1024.0, is_fused=is_fused)
    assert_same(target, golden)
    assert_same(target, record(build_network(), train_with_scaler, scale=65536.0))


@pytest.mark.parametrize("clip", [clip_in_two_calls, clip_by_sum_of_squares, clip_out_of_place])
def test_implementations_of_clipping_agree(record, clipped_golden, clip):
    assert_same(record(build_network(), process_gradients=clip), clipped_golden)


def test_another_clipping_threshold_diverges(record, clipped_golden):
    target = record(build_network(), process_gradients=lambda model: clip_by_sum_of_squares(model, 1.1 * MAX_NORM))
    assert_diverged(target, clipped_golden, step=0)


def test_clipping_must_follow_unscaling(record, clipped_golden):
    def unscale_and_clip(model, unscale):
        unscale()
        clip_by_utility(model)

    def clip_and_unscale(model, unscale):
        clip_by_utility(model)
        unscale()

    healthy, faulty = (
        record(build_network(), train_with_scaler, scale=256.0, process_gradients=function)
        for function in (unscale_and_clip, clip_and_unscale)
    )
    assert_same(healthy, clipped_golden)
    assert_diverged(faulty, clipped_golden, step=0)


def test_a_closure_matches_a_plain_step(record, golden):
    def run_step(model, loss_factor):
        build_sgd(model).step(lambda: (loss_factor * compute_batch_loss(model)).backward())

    assert_same(record(build_network(), run_step, loss_factor=1), golden)
    assert_diverged(record(build_network(), run_step, loss_factor=2), golden, kind="scale", direction="backward")
