"""Forward calls, backward calls and recomputations."""

import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from models import Lambda, build_model, compute_loss, get_tokens
from rankdiff_record import Recorder
from traces import Trace, assert_tensor

NON_SMOOTH, SELECTS_BY_VALUE, IN_BACKWARD = 2, 4, 8


def test_a_call_holds_inputs_weights_settings_and_outputs(tmp_path):
    model, x = nn.Sequential(nn.Linear(20, 30), nn.BatchNorm1d(30, eps=0.5)), torch.randn(12, 20)
    with Recorder(tmp_path, model).step():
        y = model(x)
    trace = Trace(tmp_path)
    root, linear, norm = trace.list_calls("forward")
    assert [(each.path, each.type, each.parent) for each in trace.modules] == [
        ("", "Sequential", -1),
        ("0", "Linear", 0),
        ("1", "BatchNorm1d", 0),
    ]
    assert linear.parent is root and norm["input.0"] is linear["output.0"]
    assert_tensor(root["input.0"], x)
    assert_tensor(root["output.0"], y)
    assert_tensor(linear["parameters.weight"], model[0].weight)
    assert_tensor(norm["buffers.running_var"], torch.ones(30))
    assert_tensor(trace.get_call("update")["updated_buffers.running_var"], model[1].running_var)
    assert (norm["settings.eps"].max, norm["settings.training"].max) == (0.5, 1)
    assert root.stack.startswith(f"File {__file__}, line ") and root.stack.splitlines()[0].endswith(",  y = model(x)")
    assert linear.stack.splitlines()[1] == root.stack.splitlines()[0]


def test_inputs_precede_and_outputs_follow_all_hooks(tmp_path):
    model, x = nn.Linear(20, 30), torch.randn(12, 20)
    model.register_forward_pre_hook(lambda module, args: (module.weight.data.mul_(2), 3 * args[0])[1])
    model.register_forward_hook(lambda _, args, output: output + 1)
    with Recorder(tmp_path, model).step():
        y = model(x)
    call = Trace(tmp_path).get_call("forward")
    assert_tensor(call["input.0"], x)
    assert_tensor(call["parameters.weight"], model.weight)
    assert_tensor(call["output.0"], y)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_kernel_that_writes_in_place_is_seen(tmp_path, mode):
    def scale_in_place(x):
        y = model.linear(x)
        y.data.mul_(10)
        return y

    model = Lambda(scale_in_place, linear=nn.Linear(20, 30))
    with Recorder(tmp_path, model).step(), mode():
        y = model(torch.randn(12, 20))
    root, linear = Trace(tmp_path).calls
    assert_tensor(root["output.0"], y)
    assert_tensor(linear["output.0"], y / 10)


def test_forward_is_recorded_when_it_is_called_directly(tmp_path):
    class Model(nn.Sequential):
        def forward(self, /, x, scale=2, *, module=None, **options):
            return super().forward(x) * scale

    model, x = Model(nn.Linear(20, 30)), torch.randn(12, 20)
    forward, code = model.forward, Model.forward.__code__
    with Recorder(tmp_path, model).step():
        y = forward(x, module="a", self=1)
        model(x, module="a")
    direct, plain = Trace(tmp_path).list_calls("forward", "")
    assert (direct.list_slots("input"), plain.list_slots("input")) == (["0", "module", "self"], ["0", "module"])
    assert_tensor(direct["output.0"], y)
    assert Model.forward.__code__ is code and not vars(Model.forward)


def test_vmap_is_recorded_as_one_batch(tmp_path):
    model, x = nn.Linear(20, 30), torch.randn(12, 3, 20)
    with Recorder(tmp_path, model).step():
        y = torch.func.vmap(model, in_dims=1)(x)
        torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x[:, 0])
    mapped, differentiated = Trace(tmp_path).list_calls("forward")
    assert_tensor(mapped["input.0"], x.transpose(0, 1))
    assert_tensor(mapped["output.0"], y)
    assert_tensor(differentiated["input.0"], x[:, 0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_one_call_with_the_state_of_its_children(tmp_path):
    model = nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(20, 30), nn.Tanh())))
    with Recorder(tmp_path, model).step():
        model(torch.randn(12, 20)).sum().backward()
    trace = Trace(tmp_path)
    assert [call.path for call in trace.list_calls("forward")] == ["", "0"] and trace.modules[1].type == "Sequential"
    assert_tensor(trace.get_call("state")["parameters.weight"], next(model.parameters()))
    assert_tensor(trace.get_call("gradient")["parameters_grad.weight"], next(model.parameters()).grad)


def test_names_chunks_and_wrappers_give_the_paths(tmp_path):
    chunks = [nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2))), Lambda(None, module=nn.Tanh())]
    with Recorder(tmp_path, {"policy": chunks, "critic": nn.ReLU()}).step():
        chunks[0](torch.ones(2))
    assert [(each.path, each.type, each.chunk) for each in Trace(tmp_path).modules] == [
        ("policy", "Sequential", 0),
        ("policy.0", "Linear", 0),
        ("policy", "Lambda", 1),
        ("policy.module", "Tanh", 1),
        ("critic", "ReLU", 0),
    ]


def test_a_filter_leaves_other_calls_without_slots(tmp_path):
    model = build_model()
    with Recorder(tmp_path, model, modules="*.1").step():
        compute_loss(model).backward()
    trace = Trace(tmp_path)
    assert trace.header["modules"] == ["*.1"] and trace.get_call("forward", "head").slots == {}
    assert all(call.path.startswith("layers.1") for call in trace.calls if call.slots and call.kind != "loss")
    assert trace.get_call("backward", "layers.1").list_slots("output") == ["0"]


def test_sources_follow_unrecorded_operators(tmp_path):
    model = build_model()
    with Recorder(tmp_path, model).step():
        compute_loss(model).backward()
    trace = Trace(tmp_path)

    def list_outputs(*paths):
        return sorted(trace.get_call("forward", path)["output.0"].index for path in paths)

    assert trace.get_call("forward", "layers.0.down")["input.0"].sources == list_outputs("layers.0.act", "layers.0.up")
    assert trace.get_call("forward", "layers.0")["output.0"].sources == list_outputs(
        "embed", "layers.0.norm", "layers.0.down"
    )
    assert trace.get_call("loss")["input.loss"].sources == list_outputs("")


def test_backward_calls_hold_what_autograd_gives(tmp_path):
    reference, model, expected = build_model(), build_model(), {}
    for path, module in list(reference.named_modules())[3:]:
        module.register_full_backward_hook(
            lambda _, returned, arrived, path=path: expected.update({path: (*arrived, *returned)})
        )
    compute_loss(reference).backward()
    with Recorder(tmp_path, model).step():
        compute_loss(model).backward()
    trace = Trace(tmp_path)
    assert len(expected) == 15
    for path, (arrived, returned) in expected.items():
        if not path.endswith("drop"):
            call = trace.get_call("backward", path)
            assert call.forward_call is trace.get_call("forward", path)
            assert_tensor(call["input.0"], arrived)
            assert_tensor(call["output.0"], returned)


def test_an_in_place_activation_on_a_view_has_its_gradients(tmp_path):
    traces = []
    for inplace in False, True:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(20, 30), nn.ReLU(inplace), nn.Linear(30, 20))
        with Recorder(tmp_path, model, overwrite=True).step():
            model(torch.randn(2, 12, 20)).square().sum().backward()
        calls = Trace(tmp_path).list_calls("backward")
        traces.append(
            [(call.path, name, value.shape, value.square_sum) for call in calls for name, value in call.slots.items()]
        )
    assert traces[0] == traces[1]


def test_an_unused_output_does_not_withhold_the_input_gradient(tmp_path):
    model, x = Lambda(lambda x: (2 * x, 3 * x)), torch.randn(12, 20, requires_grad=True)
    with Recorder(tmp_path, model).step():
        used, _ = model(x=x)
        used.sum().backward(retain_graph=True)
        used.backward(x.detach())
    trace = Trace(tmp_path)
    first, second = trace.list_calls("backward")
    assert_tensor(first["output.x"], torch.full((12, 20), 2.0))
    assert_tensor(second["output.x"], 2 * x)
    assert [call.list_slots("input") for call in trace.list_calls("loss")] == [["loss"], ["loss", "seed"]]


def test_each_pass_has_its_own_gradient_of_a_tied_weight(tmp_path):
    model = build_model()
    model.head.weight = model.embed.weight
    expected = [torch.autograd.grad(compute_loss(model, index), model.head.weight)[0] for index in range(2)]
    with Recorder(tmp_path, model).step():
        losses = [compute_loss(model, index) for index in range(2)]
        for loss in losses:
            loss.backward()
    trace = Trace(tmp_path)
    for index, (embed, head) in enumerate(
        zip(trace.list_calls("gradient", "embed"), trace.list_calls("gradient", "head"), strict=True)
    ):
        assert embed["parameters_grad.weight"] is head["parameters_grad.weight"]
        assert embed.forward_call is trace.list_calls("forward", "")[index]
        assert_tensor(embed["parameters_grad.weight"], expected[index])
        assert_tensor(trace.list_calls("loss")[index]["input.loss"], losses[index])


def test_a_backward_pass_that_bypasses_torch_autograd_is_recorded(tmp_path):
    model, seed = nn.Linear(20, 30), torch.randn(12, 30)
    with Recorder(tmp_path, model).step():
        y = model(torch.randn(12, 20))
        y.data = torch.empty(1)
        torch.autograd.Variable._execution_engine.run_backward(
            tensors=(y,),
            grad_tensors=(seed,),
            keep_graph=False,
            create_graph=False,
            inputs=(),
            allow_unreachable=True,
            accumulate_grad=True,
        )
    trace = Trace(tmp_path)
    assert trace.get_call("loss").list_slots("input") == ["seed"]
    assert_tensor(trace.get_call("backward")["input.0"], seed)


@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_flags_belong_to_the_code_that_has_the_operator(tmp_path, use_reentrant):
    block = Lambda(lambda x: block.act(block.linear(x)).topk(9).values, linear=nn.Linear(20, 30), act=nn.ReLU())
    call_block = block if use_reentrant is None else partial(checkpoint, block, use_reentrant=use_reentrant)
    model = Lambda(lambda x: call_block(x), block=block)
    with Recorder(tmp_path, model).step():
        model(torch.randn(12, 20, requires_grad=True)).abs().sum().backward()
    trace = Trace(tmp_path)
    flags = {call.path: call.flags for call in trace.list_calls("forward")}
    assert flags == {"": 0, "block": SELECTS_BY_VALUE, "block.linear": 0, "block.act": NON_SMOOTH}
    assert trace.get_call("loss").flags == NON_SMOOTH


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_recomputation_refers_to_the_call_that_it_repeats(tmp_path, use_reentrant, order):
    """Three micro-batches are in flight. Each calls one block twice in each of two checkpoints."""
    model = build_model()
    model.layers[1] = model.layers[0]
    model.call_block = lambda block, x: checkpoint(lambda x: block(block(x)).tanh(), x, use_reentrant=use_reentrant)
    with Recorder(tmp_path, model).step():
        losses = [compute_loss(model, index) for index in range(3)]
        for index in order:
            losses[index].backward()
    trace = Trace(tmp_path)
    recomputations = trace.list_calls("recomputation")
    assert len({call.forward_call for call in recomputations}) == len(recomputations) == 3 * 4 * 7
    for call in recomputations:
        assert call["output.0"] is call.forward_call["output.0"] and call.flags == IN_BACKWARD
    blocks = trace.list_calls("forward", "layers.0")
    expected = [call for index in order for call in reversed(blocks[4 * index : 4 * index + 4])]
    assert [call.forward_call for call in trace.list_calls("backward", "layers.0")] == expected
    roots = [call.forward_call for call in trace.list_calls("gradient", "layers.0.down")]
    assert list(dict.fromkeys(roots)) == [trace.list_calls("forward", "")[index] for index in order]


def test_threads_have_their_own_trees(tmp_path):
    model, barrier = build_model(), threading.Barrier(2, timeout=30)
    model.call_block = lambda block, x: (barrier.wait(), block(x))[1]
    with Recorder(tmp_path, model).step():
        threads = [threading.Thread(target=model, args=(get_tokens(index),)) for index in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    trace = Trace(tmp_path)
    assert len(trace.list_calls("forward", "head")) == 2
    for call in trace.list_calls("forward", "head"):
        assert call.parent.parent is None and call["output.0"] is call.parent["output.0"]
