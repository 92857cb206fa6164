"""Reduced and final gradients, updates and optimizer state, in one process."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from models import build_model, compute_loss, copy_gradients, copy_weights
from rankdiff_record import Recorder, sketch, values
from traces import NOT_MEASURED, Trace, assert_tensor, assert_update


def assert_updates(trace, before, after, tolerance=1e-6):
    for name in before:
        assert_update(trace.get_update("update", name), before[name], after[name], tolerance)


def assert_gradients(trace, role, gradients):
    for name, gradient in gradients.items():
        assert_tensor(trace.get_update(role, name), gradient)


@pytest.mark.parametrize("has_float64", [True, False])
@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_a_tiny_update_is_measured_to_full_precision(tmp_path, monkeypatch, options, has_float64):
    for module in () if has_float64 else (sketch, values):
        monkeypatch.setattr(module, "get_widest_dtype", lambda _: torch.float32)
    model = build_model()
    optimizer, before = torch.optim.AdamW(model.parameters(), 1e-6, betas=(0.8, 0.9), **options), copy_weights(model)
    with Recorder(tmp_path, model).step():
        compute_loss(model).backward()
        optimizer.step()
    trace = Trace(tmp_path)
    assert_updates(trace, before, copy_weights(model), 2e-6)
    assert_gradients(trace, "final_grad", copy_gradients(model))
    assert_tensor(trace.get_update("optimizer_state", "head.weight", ".exp_avg"), 0.2 * model.head.weight.grad)
    call = trace.get_call("update", "head")
    assert [call[f"settings.weight.{name}"].max for name in ("lr", "betas.1", "step")] == [1e-6, 0.9, 1]
    assert call["settings.weight.optimizer"].text == "AdamW" and "reduced_grad.weight" not in call.slots


def clip_with(compute_norm):
    def clip(parameters):
        gradients = [parameter.grad for parameter in parameters]
        torch._foreach_mul_(gradients, 1e-3 / compute_norm(gradients))

    return clip


CLIPPING_STYLES = {
    "imported name": lambda parameters: clip_grad_norm_(parameters, 1e-3),
    "no foreach": lambda parameters: clip_grad_norm_(parameters, 1e-3, foreach=False),
    "by value": lambda parameters: nn.utils.clip_grad_value_(parameters, 1e-4),
    "concatenated": clip_with(lambda gradients: torch.cat([each.flatten() for each in gradients]).norm()),
    "power": clip_with(lambda gradients: sum((each.double() ** 2).sum() for each in gradients).sqrt()),
    "product": clip_with(lambda gradients: sum((each * each).sum() for each in gradients).sqrt()),
    "dot": clip_with(lambda gradients: sum(each.view(-1) @ each.view(-1) for each in gradients).sqrt()),
    "maximum": clip_with(lambda gradients: max(each.abs().max() for each in gradients)),
}


@pytest.mark.parametrize("uses_closure", [False, True])
@pytest.mark.parametrize("style", CLIPPING_STYLES)
def test_the_reduced_gradient_precedes_any_clipping(tmp_path, style, uses_closure):
    model, reduced = build_model(), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def compute_gradients():
        for index in range(2):
            if index:
                model.head.weight.grad.norm()
            compute_loss(model, index).backward()
        model.head.weight.detach().norm()
        torch._foreach_mul_([parameter.grad for parameter in model.parameters()], 8)
        reduced.update(copy_gradients(model))
        CLIPPING_STYLES[style](list(model.parameters()))

    with Recorder(tmp_path, model).step():
        optimizer.step(closure=compute_gradients) if uses_closure else optimizer.step(compute_gradients())
    assert_gradients(Trace(tmp_path), "reduced_grad", reduced)
    assert_gradients(Trace(tmp_path), "final_grad", copy_gradients(model))


@pytest.mark.parametrize("unscales_first", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_gradients_are_divided_by_the_loss_scale(tmp_path, fused, unscales_first):
    model, reference = build_model(), build_model()
    compute_loss(reference).backward()
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=fused), torch.amp.GradScaler("cpu", 512.0)
    with Recorder(tmp_path, model).step():
        scaler.scale(compute_loss(model)).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1e9)
        scaler.step(optimizer)
        scaler.update()
    trace = Trace(tmp_path)
    assert trace.get_call("loss")["settings.loss_scale"].max == 512
    for role in "reduced_grad", "final_grad":
        assert_gradients(trace, role, copy_gradients(reference))


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_has_gradients_and_no_update(tmp_path, fused, set_to_none):
    model, reference = build_model(), build_model()
    compute_loss(reference).backward()
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=fused), torch.amp.GradScaler("cpu", 512.0)
    with Recorder(tmp_path, model).step():
        scaler.scale(compute_loss(model)).backward()
        model.embed.weight.grad[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none)
    call = Trace(tmp_path).get_call("update", "head")
    assert list(call.slots) == ["final_grad.weight"]
    assert_tensor(call["final_grad.weight"], reference.head.weight.grad)


def test_optimizers_that_step_inside_the_backward_pass_are_recorded(tmp_path):
    model = build_model()
    before, optimizers = copy_weights(model), {each: torch.optim.Adam([each]) for each in model.parameters()}
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda each: optimizers[each].step() or optimizers[each].zero_grad()
        )
    with Recorder(tmp_path, model).step():
        compute_loss(model).backward()
    assert_updates(Trace(tmp_path), before, copy_weights(model))


def test_a_call_after_an_optimizer_step_begins_a_segment(tmp_path):
    model = build_model()
    optimizer, weights = torch.optim.Adam(model.parameters(), fused=True), [copy_weights(model)["head.weight"]]
    with Recorder(tmp_path, model).step():
        for _ in range(2):
            compute_loss(model).backward()
            optimizer.step()
            weights.append(copy_weights(model)["head.weight"])
    trace = Trace(tmp_path)
    assert [call.segment for call in trace.list_calls("update", "head")] == [0, 1]
    for forward, update in zip(trace.list_calls("forward", "head"), trace.list_calls("update", "head")):
        assert_tensor(forward["parameters.weight"], weights[forward.segment])
        assert_update(update["update.weight"], *weights[update.segment : update.segment + 2])


def test_master_weights_are_found_by_their_values(tmp_path):
    model = build_model().bfloat16()
    masters = {name: weight.float() for name, weight in copy_weights(model).items()}
    before, optimizer = copy.deepcopy(masters), torch.optim.Adam(list(masters.values())[::-1], 1e-6)
    with Recorder(tmp_path, model).step():
        compute_loss(model).backward()
        for name, parameter in model.named_parameters():
            masters[name].grad = parameter.grad.float()
        optimizer.step()
        for name, parameter in model.named_parameters():
            parameter.data.copy_(masters[name])
    assert_updates(Trace(tmp_path), before, masters)
    assert Trace(tmp_path).get_update("update", "head.weight").dtype == "float32"


@pytest.mark.parametrize("updates_model", [False, True])
def test_an_unknown_tensor_counts_only_against_parameters_without_an_update(tmp_path, updates_model):
    model, unknown = build_model(), torch.ones(7, requires_grad=True)
    optimizer = torch.optim.SGD([unknown, *(model.parameters() if updates_model else ())], 0.1)
    with Recorder(tmp_path, model).step():
        (compute_loss(model) * unknown.sum()).backward()
        optimizer.step()
    assert Trace(tmp_path).get_update("update", "head.weight").kind == (0 if updates_model else NOT_MEASURED)


@pytest.mark.parametrize("style", ["operator", "data", "assignment", "foreach"])
def test_a_hand_written_optimizer_and_a_moving_average_have_updates(tmp_path, style):
    models = nn.ModuleDict({"student": build_model(), "average": build_model().requires_grad_(False)})
    parameters, before = list(models.student.parameters()), copy_weights(models)
    with Recorder(tmp_path, models).step():
        compute_loss(models.student).backward()
        gradient = models.student.head.weight.grad.clone()
        with torch.no_grad():
            if style == "foreach":
                torch._foreach_add_(parameters, [each.grad for each in parameters], alpha=-1e-3)
            for parameter in parameters:
                if style == "operator":
                    parameter -= 1e-3 * parameter.grad
                elif style == "data":
                    parameter.data.add_(parameter.grad, alpha=-1e-3)
                elif style == "assignment":
                    parameter.data = parameter.data - 1e-3 * parameter.grad
            torch._foreach_lerp_(list(models.average.parameters()), parameters, 0.5)
        models.zero_grad()
    assert_updates(Trace(tmp_path), before, copy_weights(models))
    assert_tensor(Trace(tmp_path).get_update("final_grad", "student.head.weight"), gradient)


class KernelOptimizer:
    """Writes through NumPy, which PyTorch sees no more than a native kernel."""

    def __init__(self, model):
        self.parameters = list(model.parameters())

    def step(self):
        for parameter in self.parameters:
            parameter.detach().numpy()[...] -= parameter.grad.numpy()


@pytest.mark.parametrize("is_given", [False, True])
def test_a_kernel_that_updates_weights_is_noticed(tmp_path, is_given):
    model = build_model()
    optimizer, before, step = KernelOptimizer(model), copy_weights(model), KernelOptimizer.step
    with Recorder(tmp_path, model, optimizer if is_given else None).step():
        compute_loss(model).backward()
        pickle.dumps(optimizer)
        optimizer.step()
    assert_updates(Trace(tmp_path), before, copy_weights(model), 1e-6 if is_given else 1e-3)
    assert KernelOptimizer.step is step and list(vars(optimizer)) == ["parameters"]


def test_inference_has_no_update_call(tmp_path):
    model = nn.Sequential(nn.Linear(20, 30), nn.BatchNorm1d(30)).eval()
    with Recorder(tmp_path, model).step(), torch.no_grad():
        model(torch.randn(12, 20)).norm()
    assert {call.kind for call in Trace(tmp_path).calls} == {"forward"}


def test_a_sparse_gradient_is_measured(tmp_path):
    model = nn.Embedding(40, 20, sparse=True)
    with Recorder(tmp_path, model).step():
        model(torch.randint(40, (60,))).square().sum().backward()
    assert_tensor(Trace(tmp_path).get_update("final_grad", "weight"), model.weight.grad.to_dense())
