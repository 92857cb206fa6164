"""Models under torch.compile. The expected values come from PyTorch's module hooks on an eager copy."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from models import WIDTH, Lambda, build_model, compute_loss, run_ranks
from rankdiff_record import Recorder, compiler_compat
from traces import Trace, assert_tensor

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="needs PyTorch 2.13")
COMPILED = 16


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def compile_model(model, style, backend="aot_eager"):
    """Returns the callable that replaces `model`."""
    options = {"backend": backend, "fullgraph": True}
    if style == "whole":
        return torch.compile(model, **options)
    if style == "function":
        return torch.compile(lambda tokens: model(tokens), **options)
    if style == "forward":
        model.forward = torch.compile(model.forward, **options)
    for index, block in enumerate(model.layers):
        if style == "blocks":
            model.layers[index] = torch.compile(block, **options)
        elif style == "blocks in place":
            block.compile(**options)
    return model


def capture_products(model, run_step):
    """Returns the tensors of each linear layer and convolution, by call kind, module path and slot name."""
    tensors, model = {}, copy.deepcopy(model)
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d):

            def store_forward(module, args, output, path=path):
                tensors["forward", path, "input.0"], tensors["forward", path, "output.0"] = args[0], output

            def store_backward(module, input_gradients, output_gradients, path=path):
                tensors["backward", path, "input.0"] = output_gradients[0]
                tensors["backward", path, "output.0"] = input_gradients[0]

            module.register_forward_hook(store_forward)
            module.register_full_backward_hook(store_backward)
    run_step(model)
    return tensors


def assert_products(trace, expected_tensors, tolerance=1e-5):
    assert expected_tensors
    for (kind, path, slot_name), tensor in expected_tensors.items():
        value = trace.get_call(kind, path)[slot_name]
        assert_tensor(value, tensor.flatten(0, 1) if len(value.shape) == 2 < tensor.dim() else tensor, tolerance)


def run_step(model):
    compute_loss(model).backward()


@pytest.mark.parametrize("style", ["whole", "function", "forward", "blocks", "blocks in place"])
def test_products_are_recorded_under_their_modules_without_recompilation(tmp_path, style):
    model, counter = build_model(), CompileCounterWithBackend("aot_eager")
    expected_tensors = capture_products(model, run_step)
    compiled = compile_model(model, style, counter)
    is_compiled_first = style in ("whole", "blocks in place")
    if is_compiled_first:
        run_step(compiled)
    recorder = Recorder(tmp_path, model, steps=[0, 2])
    for _ in range(3):
        with recorder.step():
            run_step(compiled)
    assert counter.frame_count == 1
    for trace in Trace(tmp_path, 0), Trace(tmp_path, 2):
        assert_products(trace, expected_tensors)
        block, root = trace.get_call("forward", "layers.1"), trace.get_call("forward", "")
        assert (trace.get_call("forward", "layers.1.up").parent, block.parent) == (block, root)
        assert trace.get_call("backward", "layers.1.up").forward_call.parent is block
        assert block.flags == COMPILED
        assert ("output.0" in block.slots) == style.startswith("blocks")
        assert ("input.0" in root.slots) == (style != "function")
        assert_tensor(trace.get_call("state", "layers.1.norm")["parameters.weight"], model.layers[1].norm.weight)
        assert len(trace.list_calls("loss")) == len(trace.list_calls("gradient", "layers.1.norm")) == 1


def test_recording_changes_no_bit_of_an_inductor_step(tmp_path):
    def train(is_recorded):
        torch.manual_seed(0)
        model.load_state_dict(initial_state)
        model.zero_grad()
        with Recorder(tmp_path, model).step() if is_recorded else contextlib.nullcontext():
            loss = run_autocast_step(compiled)
        return [loss, torch.get_rng_state(), *(parameter.grad for parameter in model.parameters())]

    def run_autocast_step(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = compute_loss(model)
        loss.backward()
        return loss

    model = build_model()
    del model.layers[1]
    initial_state, expected_tensors = copy.deepcopy(model.state_dict()), capture_products(model, run_autocast_step)
    compiled = compile_model(model, "whole", "inductor")
    recorded_results = train(True)
    torch.compiler.reset()  # The plain step gets code that was compiled outside any recorded step.
    for recorded, plain in zip(recorded_results, train(False), strict=True):
        assert torch.equal(recorded, plain)
    assert_products(Trace(tmp_path), expected_tensors, 0.05)


def test_gradients_belong_to_the_call_that_built_the_graph(tmp_path):
    model, x = nn.Sequential(nn.Linear(16, 16)), torch.randn(12, 16, requires_grad=True)
    compiled = torch.compile(model, backend="aot_eager")
    with Recorder(tmp_path, model).step():
        output = compiled(x)
        with torch.no_grad():
            compiled(x)
        output.sum().backward()
    trace = Trace(tmp_path)
    assert trace.get_call("backward", "0").forward_call is trace.list_calls("forward", "0")[0]


def test_convolutions_are_recorded(tmp_path):
    def run_image_step(model):
        model(images).square().sum().backward()

    images = torch.randn(2, 3, 9, 9, requires_grad=True)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 6, 3, groups=2, bias=False))
    with Recorder(tmp_path, model).step():
        run_image_step(torch.compile(model, backend="aot_eager"))
    assert_products(Trace(tmp_path), capture_products(model, run_image_step))


@pytest.mark.parametrize("style", ["whole", "blocks in place"])
def test_recomputed_products_are_not_taken_for_gradients(tmp_path, style):
    model = build_model()
    for block in model.layers:  # A square weight has the shape of its transpose.
        block.gate, block.up, block.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
    expected_tensors = capture_products(model, run_step)
    model.call_block = lambda block, x: checkpoint(block, x, use_reentrant=False)
    with Recorder(tmp_path, model).step():
        run_step(compile_model(model, style))
    assert_products(Trace(tmp_path), expected_tensors)


def test_the_bias_is_added_and_a_fused_residual_is_not_taken_for_the_output(tmp_path):
    def compute_rewritten(x):
        x = x @ model.first.weight.t() + model.first.bias
        return torch.addmm(x, x, model.second.weight.t())

    model = Lambda(compute_rewritten, first=nn.Linear(16, 16), second=nn.Linear(16, 16, bias=False))
    x = torch.randn(12, 16)
    with Recorder(tmp_path, model).step():
        torch.compile(model, backend="eager")(x)
    trace = Trace(tmp_path)
    assert_tensor(trace.get_call("forward", "first")["output.0"], model.first(x))
    assert_tensor(trace.get_call("forward", "second")["input.0"], model.first(x))
    assert "output.0" not in trace.get_call("forward", "second").slots


def test_ambiguous_products_have_no_values(tmp_path):
    """One module is called twice. Autocast copies the equal weights of two others."""
    model = nn.Sequential(*[nn.Linear(16, 16)] * 2, nn.Linear(16, 16))
    model.append(copy.deepcopy(model[2]))
    with Recorder(tmp_path, model).step():
        with torch.autocast("cpu", torch.bfloat16):
            output = torch.compile(model, backend="aot_eager")(torch.randn(12, 16))
        output.sum().backward()
    trace = Trace(tmp_path)
    assert [call.path for call in trace.list_calls("forward")] == ["", "0"]
    assert [call.path for call in trace.list_calls("backward")] == [""]
    assert (
        trace.get_call("forward", "0").list_slots("input") == trace.get_call("forward", "0").list_slots("output") == []
    )


def test_a_compiled_training_step_with_graph_breaks_is_recorded(tmp_path):
    def train_step():
        run_step(model)
        optimizer.step()

    def call_after_break(block, x):
        torch._dynamo.graph_break()
        return block(x)

    model, counter = build_model(), CompileCounterWithBackend("aot_eager")
    expected_tensors, optimizer = capture_products(model, run_step), torch.optim.SGD(model.parameters(), 0.1)
    model.call_block = call_after_break
    with Recorder(tmp_path, model).step():
        torch.compile(train_step, backend=counter)()
    trace = Trace(tmp_path)
    assert_products(trace, expected_tensors)
    assert_tensor(trace.get_update("final_grad", "head.weight"), model.head.weight.grad)
    assert trace.get_update("update", "head.weight") is not None
    traced_stacks = [node.stack_trace or "" for graph in counter.graphs for node in graph.graph.nodes]
    assert traced_stacks and not any("rankdiff_record" in stack for stack in traced_stacks)


def test_eager_calls_are_recorded_after_compiled_code_raises(tmp_path):
    model = build_model()
    with Recorder(tmp_path, model).step():
        with pytest.raises(RuntimeError, match="indices"):
            torch.compile(model, backend="eager")(torch.ones(2, 3))
        run_step(model)
    assert "output.0" in Trace(tmp_path).get_call("forward", "layers.0.norm").slots


def test_nothing_is_measured_inside_a_cuda_graph(tmp_path, monkeypatch):
    """The mock of Inductor's graph manager runs the first layer on the CPU."""
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    monkeypatch.setattr(CUDAGraphTreeManager, "_run", lambda manager, inputs, function_id: model.first(inputs))
    run_graph = torch.compiler.disable(lambda x: CUDAGraphTreeManager._run(None, x, 0))
    model = Lambda(lambda x: model.second(run_graph(x)), first=nn.Linear(16, 16), second=nn.Linear(16, 16))
    with Recorder(tmp_path, model).step():
        monkeypatch.setattr(compiler_compat, "may_use_cuda_graphs", lambda: True)
        torch.compile(model, backend="eager")(torch.randn(12, 16))
    assert [call.path for call in Trace(tmp_path).list_calls("forward")] == ["", "second"]


def test_an_older_pytorch_refuses_a_compiled_model(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler_compat, "IS_SUPPORTED", False)
    with pytest.raises(ValueError, match="layers.0 went through torch.compile"):
        Recorder(tmp_path, compile_model(build_model(), "blocks"))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2 blocks", "fsdp2 blocks in place"])
def test_data_parallel_models_are_recorded(tmp_path, wrapper):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def check_rank(rank):
        model = build_model()
        expected_tensors, weight = capture_products(model, run_step), model.layers[1].up.weight.detach().clone()
        if wrapper == "ddp":
            model = torch.compile(nn.parallel.DistributedDataParallel(model), backend="aot_eager")
        else:
            for index, block in enumerate(model.layers):
                if wrapper.endswith("in place"):
                    block.compile(backend="aot_eager")
                else:
                    model.layers[index] = torch.compile(block, backend="aot_eager")
            for module in *model.layers, model:
                fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        with Recorder(tmp_path / "run", model).step():
            run_step(model)
        trace = Trace(tmp_path / "run", 0, rank)
        assert_products(trace, expected_tensors)
        assert_tensor(trace.get_call("forward", "layers.1.up")["parameters.weight"], weight)
        assert len(trace.list_calls("gradient", "layers.1.norm")) == 1

    run_ranks(tmp_path, check_rank)
