"""Imitations of the attributes by which Megatron's and DeepSpeed's optimizers describe their master weights."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from rankdiff_record import Recorder
from traces import Trace, assert_tensor, assert_update

BEGIN, END, SIZE = 130, 600, 600


class ShardedOptimizer:
    """This rank owns the elements [BEGIN, END) of the weight, and none of the bias."""

    def __init__(self, model, padding=0):
        self.model, self.padding = model, padding
        self.master = torch.cat([torch.zeros(padding), model.weight.detach().float().flatten()[BEGIN:END]])
        self.optimizer = torch.optim.Adam([self.master], 1e-6)

    def reduce_gradients(self):
        self.gradient = 2 * self.model.weight.grad.float()
        self.model.zero_grad()

    def step(self):
        self.master.grad = torch.cat([torch.zeros(self.padding), self.gradient.flatten()[BEGIN:END]])
        self.master.grad.norm()
        self.master.grad.mul_(0.25)
        self.optimizer.step()
        self.model.bias.data.add_(1)  # Another rank's update arrives.


def imitate_megatron(model):
    optimizer = ShardedOptimizer(model)
    vars(optimizer).update(
        buffers=[SimpleNamespace(params=list(model.parameters()))],
        model_float16_groups=[[model.weight]],
        shard_float16_groups=[[None]],
        shard_fp32_from_float16_groups=[[optimizer.master]],
        model_fp32_groups=[[]],
        shard_fp32_groups=[[]],
        _get_model_param_range_map=lambda _: {"param": SimpleNamespace(start=BEGIN, end=END)},
    )
    chained = type("ChainedOptimizer", (), {"step": lambda _: optimizer.step()})()
    chained.chained_optimizers = [optimizer]
    return optimizer, chained


def imitate_zero2(model):
    optimizer = ShardedOptimizer(model, padding=7)
    model.bias._hp_mapping, model.weight._index_in_param_group = None, 0
    model.weight._hp_mapping = SimpleNamespace(
        lp_fragment_address=SimpleNamespace(start=BEGIN, numel=END - BEGIN),
        hp_fragment_address=SimpleNamespace(start=7, numel=END - BEGIN),
        hp_fragment=optimizer.master[7:],
        get_lp_grad_fragment=lambda _: optimizer.gradient.flatten()[BEGIN:END],
    )
    return optimizer, None


@pytest.mark.parametrize("imitate", [imitate_megatron, imitate_zero2])
def test_a_sharded_optimizer_gives_pieces_of_the_master_weights(tmp_path, imitate):
    model = nn.Linear(20, 30).bfloat16()
    before = model.weight.detach().float()
    optimizer, given_optimizer = imitate(model)
    with Recorder(tmp_path, model, given_optimizer).step():
        model(torch.randn(12, 20).bfloat16()).square().sum().backward()
        optimizer.reduce_gradients()
        optimizer.step()
    call = Trace(tmp_path).get_call("update")
    after = torch.cat([before.flatten()[:BEGIN], optimizer.master[optimizer.padding :]]).view(30, 20)
    assert (call["update.weight"].piece_begin, call["update.weight"].piece_end) == (BEGIN, END)
    assert_update(call["update.weight"], before, after)
    assert_tensor(call["reduced_grad.weight"], optimizer.gradient)
    assert_tensor(call["final_grad.weight"], optimizer.gradient / 4)
    assert_tensor(call["optimizer_state.weight.exp_avg"], optimizer.gradient / 40)
    assert not any("bias" in name for name in call.slots)


def test_megatrons_distributed_optimizer_updates_views_of_fp32_parameters(tmp_path):
    model = nn.Linear(20, 30)
    before, gradient = model.weight.detach().clone(), torch.randn(30, 20)
    view = model.weight.view(-1)[BEGIN:END]
    optimizer, chained = imitate_megatron(model)
    optimizer.optimizer.param_groups[0].update(params=[view], lr=1e-3)
    vars(optimizer).update(
        model_float16_groups=[[]],
        model_fp32_groups=[[model.weight]],
        shard_fp32_groups=[[view]],
        step=optimizer.optimizer.step,
    )
    with Recorder(tmp_path, model, chained).step():
        model(torch.randn(12, 20)).sum().backward()
        view.grad = gradient.flatten()[BEGIN:END]
        chained.step()
    call = Trace(tmp_path).get_call("update")
    assert_tensor(call["final_grad.weight"], gradient)
    assert_update(call["update.weight"], before, model.weight.detach())


def test_zero_stage_3_gives_whole_weights_in_calls_and_pieces_in_updates(tmp_path, monkeypatch):
    monkeypatch.setattr(dist, "get_rank", lambda _: 1)
    model = nn.Linear(20, 30, bias=False)
    weight, before = model.weight, model.weight.detach().clone()
    partition = torch.cat([before.flatten()[301:], torch.zeros(3)])[:301]
    partition.ds_numel, weight.data = 301, torch.empty(0)
    master = torch.cat([torch.zeros(5), partition])
    zero = SimpleNamespace(
        grad_position={0: [0, 5, 301]},
        get_param_id=lambda _: 0,
        fp32_partitioned_groups_flat=[master],
        fp16_groups=[[weight]],
        averaged_gradients={},
        offload_optimizer=False,
        loss_scale=4.0,
    )
    vars(weight).update(
        ds_tensor=partition, ds_numel=SIZE, ds_shape=before.shape, ds_process_group=None, _z3_optimizer=zero
    )
    model.register_forward_pre_hook(lambda *_: setattr(weight, "data", before))
    with Recorder(tmp_path, model).step():
        (4 * model(torch.randn(12, 20)).square().sum()).backward()
        gradient, weight.grad, weight.data = weight.grad / 4, None, torch.empty(0)
        zero.averaged_gradients[0] = [torch.cat([4 * gradient.flatten()[301:], torch.zeros(2)])]
        zero.averaged_gradients[0][0].norm()
        master.grad = torch.cat([torch.zeros(5), zero.averaged_gradients[0][0] / 4])
        torch.optim.SGD([master], 1e-3).step()
        partition.copy_(master[5:])
    trace = Trace(tmp_path)
    assert_tensor(trace.get_call("forward")["parameters.weight"], before)
    assert_tensor(trace.get_update("reduced_grad", "weight"), gradient)
    assert_update(
        trace.get_update("update", "weight"), before, torch.cat([before.flatten()[:301], master[5:-2]]).view(30, 20)
    )


def test_megatrons_main_param_and_main_grad_are_used(tmp_path):
    model = nn.Linear(20, 30, bias=False).bfloat16()
    weight, before = model.weight, model.weight.detach().float()
    weight.main_param, weight.main_grad = before + 1e-5, torch.randn(30, 20)
    with Recorder(tmp_path, model).step():
        model(torch.randn(12, 20).bfloat16()).sum().backward()
        weight.grad, weight.main_param.grad = None, weight.main_grad
        torch.optim.SGD([weight.main_param], 1e-6).step()
    assert_tensor(Trace(tmp_path).get_update("final_grad", "weight"), weight.main_grad)
    assert_update(Trace(tmp_path).get_update("update", "weight"), before + 1e-5, weight.main_param)
