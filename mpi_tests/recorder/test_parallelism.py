"""PyTorch's parallel wrappers on Gloo ranks, against one process that has all the data."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from models import WIDTH, build_model, compute_loss, copy_gradients, copy_weights, run_ranks
from rankdiff_record import Recorder
from traces import Trace, assert_tensor, assert_update

needs_cpu_support = pytest.mark.skipif(torch.__version__ < "2.10", reason="needs a newer PyTorch on a CPU")
DTENSOR, SHARDED, PARTIAL_SUM = 2, 4, 8


def train(directory, model, indices, reduce=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.9, foreach=False)
    with Recorder(directory, model).step():
        for index in indices:
            (compute_loss(model, index) / len(indices)).backward()
        reduce()
        optimizer.step()


def list_module_calls(trace):
    kinds = ("forward", "backward", "gradient")
    return sorted((call.kind, call.path, sorted(call.slots)) for call in trace.calls if call.kind in kinds)


def apply_fsdp1(model, **options):
    policy = fsdp.wrap.ModuleWrapPolicy([type(model.layers[0])])
    return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def apply_fsdp2(model, mesh=None):
    for module in *model.layers, model.head, model:
        fsdp.fully_shard(module, mesh=mesh or init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(nn.parallel.DistributedDataParallel, id="ddp"),
        pytest.param(apply_fsdp1, id="fsdp1", marks=needs_cpu_support),
        pytest.param(
            lambda model: apply_fsdp1(model, use_orig_params=True), id="fsdp1 original", marks=needs_cpu_support
        ),
        pytest.param(apply_fsdp2, id="fsdp2", marks=needs_cpu_support),
    ],
)
def test_data_parallel_wrappers_leave_the_calls_alone_and_their_pieces_cover_each_parameter(tmp_path, wrap):
    def record(rank):
        model = wrap(build_model())
        clip = getattr(model, "clip_grad_norm_", lambda limit: nn.utils.clip_grad_norm_(model.parameters(), limit))
        train(tmp_path / "run", model, [rank], lambda: clip(1e9))

    run_ranks(tmp_path, record, 3)
    reference, single = build_model(), build_model()
    before = copy_weights(reference)
    train(tmp_path / "reference", reference, range(3))
    train(tmp_path / "single", single, [1])
    traces = [Trace(tmp_path / "run", 0, rank) for rank in range(3)]
    assert traces[1].modules == Trace(tmp_path / "single").modules
    assert list_module_calls(traces[1]) == list_module_calls(Trace(tmp_path / "single"))
    for name, gradient in copy_gradients(reference).items():
        path, _, own_name = name.rpartition(".")
        assert_tensor(traces[1].get_call("forward", path)[f"parameters.{own_name}"], before[name])
        assert_tensor(
            traces[1].get_call("gradient", path)[f"parameters_grad.{own_name}"], single.get_parameter(name).grad
        )
        is_covered = torch.zeros(gradient.numel(), dtype=torch.bool)
        for trace in (each for each in traces if each.get_update("update", name)):
            update = trace.get_update("update", name)
            assert_update(update, before[name], reference.get_parameter(name), 1e-3)
            for role, suffix in ("reduced_grad", ""), ("final_grad", ""), ("optimizer_state", ".momentum_buffer"):
                assert_tensor(trace.get_update(role, name, suffix), gradient, 1e-4)
            is_covered[slice(update.piece_begin, update.piece_end) if update.piece_begin >= 0 else ...] = True
        assert is_covered.all()
    assert any(call.flags == 8 and "output.0" in call.slots for call in traces[1].list_calls("collective"))


def test_a_norm_before_the_reduction_is_not_the_reduced_gradient(tmp_path):
    def check(rank):
        model = build_model()

        def reduce():
            model.head.weight.grad.norm()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
            model.head.weight.grad.norm()
            dist.all_reduce(torch.ones(1))
            model.head.weight.grad.mul_(0.5)

        train(tmp_path, model, [rank], reduce)
        assert_tensor(Trace(tmp_path, 0, rank).get_update("reduced_grad", "head.weight"), 2 * model.head.weight.grad)

    run_ranks(tmp_path, check)


@needs_cpu_support
def test_dtensors_have_their_placements_and_their_collectives_a_parent(tmp_path):
    from torch.distributed.tensor import Shard

    def build_network():
        torch.manual_seed(0)
        return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH, bias=False))

    def check(rank):
        reference, model, x = build_network(), build_network(), torch.randn(2, 12, WIDTH)
        expected = reference(x)
        expected.square().sum().backward()
        plan = {
            "0": SequenceParallel(),
            "1": ColwiseParallel(input_layouts=Shard(1)),
            "2": RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
        with Recorder(tmp_path, model).step():
            model(x.chunk(2, 1)[rank]).square().sum().backward()
        trace = Trace(tmp_path, 0, rank)
        weight = trace.get_call("forward", "1")["parameters.weight"]
        assert (weight.flags, weight.mesh) == (1 | DTENSOR | SHARDED, [2, 0, 1])
        assert_tensor(weight, reference[1].weight.chunk(2)[rank])
        assert_tensor(trace.get_call("forward", "2")["output.0"], expected.chunk(2, 1)[rank])
        assert_tensor(trace.get_update("final_grad", "1.weight"), reference[1].weight.grad.chunk(2)[rank])
        assert trace.get_update("final_grad", "0.weight").flags == DTENSOR | PARTIAL_SUM
        calls = trace.list_calls("collective")
        assert all("output.0" in call.slots for call in calls)
        assert [(call.collective.operation, call.parent.kind, call.parent.path) for call in calls] == [
            ("all_gather", "forward", "1"),
            ("reduce_scatter", "forward", "2"),
            ("all_gather", "backward", "2"),
            ("reduce_scatter", "backward", "1"),
        ]

    run_ranks(tmp_path, check)


@needs_cpu_support
def test_fsdp_over_tensor_parallelism_gives_pieces_of_the_local_shard(tmp_path):
    def record(rank):
        mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), build_model()
        for block in model.layers:
            parallelize_module(
                block, mesh["tp"], {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
            )
        train(tmp_path / "run", apply_fsdp2(model, mesh["dp"]), [rank // 2])

    run_ranks(tmp_path, record, 4)
    reference = build_model()
    train(tmp_path / "reference", reference, range(2))
    for rank in range(4):
        for name, dimension in ("layers.0.up.weight", 0), ("layers.0.down.weight", 1):
            value = Trace(tmp_path / "run", 0, rank).get_update("final_grad", name)
            assert (value.flags, value.mesh, value.piece_begin) == (DTENSOR | SHARDED, [2, 0, 1, 2, 3], rank // 2 * 512)
            assert_tensor(value, reference.get_parameter(name).grad.chunk(2, dimension)[rank % 2], 1e-4)


@needs_cpu_support
def test_a_pipelines_shape_inference_leaves_no_data(tmp_path):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def check(rank):
        model = build_model().layers[rank]
        schedule = Schedule1F1B(PipelineStage(model, rank, 2, torch.device("cpu")), 2, loss_fn=nn.functional.mse_loss)
        data = torch.randn(4, 12, WIDTH)
        with Recorder(tmp_path, model).step():
            schedule.step(target=data) if rank else schedule.step(data)
        trace = Trace(tmp_path, 0, rank)
        assert trace.get_call("shape_inference").slots == {}
        assert (
            len(trace.list_calls("forward", "up"))
            == len(trace.list_calls("gradient", "up"))
            == len(trace.list_calls("loss"))
            == 2
        )
        collectives = trace.list_calls("collective")
        assert [value.shape for call in collectives for value in call.slots.values()] == [[2, 12, WIDTH]] * 4
        assert all(call.parent is None and call.collective.peer == 1 - rank for call in collectives)

    run_ranks(tmp_path, check)
