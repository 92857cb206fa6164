"""Jobs on two Gloo ranks, against one process that has all the data. One pair of processes records them all."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tensor_parallel
from torch.utils.data import DistributedSampler

from detection.faults import corrupt_output, make_scaling
from detection.models import compute_loss
from models import run_ranks
from training import TOKENS, build_network, build_sgd, compute_batch_loss, record_run, scale_gradients
from verdicts import assert_diverged, assert_same

FAULTY_MODULE = "layers.1.mlp.up"


def build_variant(is_faulty):
    model = build_network()
    if is_faulty:
        corrupt_output(model.get_submodule(FAULTY_MODULE), make_scaling(1.02))
    return model


def get_local_tokens(rank=None):
    return TOKENS[list(DistributedSampler(TOKENS, rank=rank))]


def record_ddp(directory, is_faulty=False, sampler_rank=None):
    def run_step(model):
        first, second = get_local_tokens(sampler_rank).chunk(2)
        with model.no_sync():
            (compute_batch_loss(model, first) / 2).backward()
        (compute_batch_loss(model, second) / 2).backward()
        build_sgd(model).step()

    record_run(directory, nn.parallel.DistributedDataParallel(build_variant(is_faulty)), run_step)


def record_fsdp(directory, is_faulty):
    model = build_variant(is_faulty)
    for module in *model.layers, model:
        fsdp.fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    record_run(directory, model, tokens=get_local_tokens())


def record_tensor_parallel(directory, is_faulty, swapped_module=None):
    """The embedding is split by vocabulary. Sequence parallelism gives the last norm a Partial gradient."""
    model = build_network()
    if is_faulty:
        model.get_submodule(FAULTY_MODULE).register_forward_hook(lambda _, __, output: output * 1.02)
    if swapped_module:
        weight = model.get_submodule(swapped_module).weight.data
        weight.copy_(weight.roll(weight.shape[1] // 2, 1))
    plan = {
        "embedding": tensor_parallel.RowwiseParallel(input_layouts=Replicate()),
        "layers.*.mlp.gate": tensor_parallel.ColwiseParallel(),
        "layers.*.mlp.up": tensor_parallel.ColwiseParallel(),
        "layers.*.mlp.down": tensor_parallel.RowwiseParallel(),
        "layers": tensor_parallel.PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=Shard(1)),
        "norm": tensor_parallel.SequenceParallel(),
        "head": tensor_parallel.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    record_run(directory, tensor_parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan))


def record_pipeline(directory, is_faulty):
    rank, model = dist.get_rank(), build_variant(is_faulty)
    del model.layers._modules[str(1 - rank)]
    for name in ["embedding"] if rank else ["norm", "head"]:
        delattr(model, name)
    model.forward = lambda x: model.head(model.norm(model.layers(x))) if rank else model.layers(model.embedding(x))
    schedule = pipelining.Schedule1F1B(pipelining.PipelineStage(model, rank, 2, torch.device("cpu")), 2, compute_loss)

    def run_step(model):
        schedule.step(target=TOKENS[:, 1:]) if rank else schedule.step(TOKENS[:, :-1])
        build_sgd(model).step()

    record_run(directory, model, run_step)


def record_manual_reduction(directory, skipped_parameter=None, divisor=2, rank1_learning_rate=0.1):
    """Each rank's loss is its local mean."""

    def reduce_gradients(model):
        for name, parameter in model.named_parameters():
            if name != skipped_parameter:
                dist.all_reduce(parameter.grad)
        scale_gradients(model, 1 / divisor)

    model = build_network()
    optimizer = torch.optim.SGD(model.parameters(), rank1_learning_rate if dist.get_rank() else 0.1)
    record_run(directory, model, tokens=get_local_tokens(), optimizer=optimizer, process_gradients=reduce_gradients)


LAYOUTS = {"ddp": record_ddp, "fsdp": record_fsdp, "tp": record_tensor_parallel, "pp": record_pipeline}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("distributed")

    def record_all(rank):
        for name, record_layout in LAYOUTS.items():
            record_layout(directory / name, is_faulty=False)
            record_layout(directory / f"faulty_{name}", is_faulty=True)
        record_tensor_parallel(directory / "swapped_shards", is_faulty=False, swapped_module="layers.1.mlp.down")
        record_ddp(directory / "duplicated_shard", sampler_rank=0)
        record_manual_reduction(directory / "manual")
        record_manual_reduction(directory / "unreduced", skipped_parameter=f"{FAULTY_MODULE}.weight")
        record_manual_reduction(directory / "summed", divisor=1)
        record_manual_reduction(directory / "unequal_rates", rank1_learning_rate=0.11)

    run_ranks(directory, record_all)
    return directory


@pytest.mark.parametrize("name", [*LAYOUTS, "manual"])
def test_a_healthy_layout_is_the_same(runs, golden, name):
    assert_same(runs / name, golden)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_fault_is_named_in_each_layout(runs, golden, name):
    assert_diverged(runs / f"faulty_{name}", golden, module=FAULTY_MODULE, direction="forward", kind="scale")


def test_a_weight_with_swapped_shards_is_named(runs, golden):
    assert_diverged(runs / "swapped_shards", golden, module="layers.1.mlp.down", kind="parameter")


def test_ranks_that_read_the_same_shard_have_duplicated_samples(runs, golden):
    assert_diverged(runs / "duplicated_shard", golden, "duplicate|twice", kind="input")


def test_an_unreduced_gradient_is_named(runs, golden):
    assert_diverged(runs / "unreduced", golden, module=FAULTY_MODULE, kind="missing_reduction")


def test_a_sum_of_local_means_is_a_wrong_scale(runs, golden):
    assert_diverged(runs / "summed", golden, kind="scale", direction="backward")


def test_replicas_that_end_a_step_with_different_weights_diverge(runs, golden):
    assert_diverged(runs / "unequal_rates", golden, kind="replica_mismatch", ranks=[1], step=0)
