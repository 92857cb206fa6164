"""Every collective leaves an entry, whose result is measured once it is complete."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional_collectives

from models import Lambda, run_ranks
from rankdiff_record import Recorder, compat
from traces import Trace, assert_statistics

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def get_data(rank):
    return torch.arange(4.0) + 10 * rank


def list_cases(rank):
    """Yields (operation, function, result). The function takes the data that this rank sends."""
    peer, world = 1 - rank, dist.group.WORLD
    total, joined = get_data(0) + get_data(1), torch.cat([get_data(0), get_data(1)])
    scattered, exchanged = total.chunk(2)[rank], torch.cat([get_data(each).chunk(2)[rank] for each in range(2)])

    def run_coalesced(collective, *tensors):
        with dist._coalescing_manager():
            collective(*tensors)

    def exchange(first, second):
        for function in (first, second) if rank else (second, first):
            function()

    def run_batch(x, y):
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, y, peer)]):
            work.wait()

    def wait(tensor):
        return tensor + 0

    yield "all_reduce", lambda x: dist.all_reduce(x), total
    yield "all_reduce", lambda x: dist.all_reduce(x, async_op=True).wait(), total
    yield "all_reduce", lambda x: dist.all_reduce(x, async_op=True).get_future().wait(), total
    yield "all_reduce", lambda x: dist.all_reduce_coalesced(list(x.chunk(2))), total
    yield "all_reduce", lambda x: run_coalesced(dist.all_reduce, x), total
    yield "all_reduce", lambda x: wait(functional_collectives.all_reduce(x, "sum", world)), total
    yield "all_gather", lambda x: dist.all_gather(list(torch.zeros(2, 4)), x), joined
    yield "all_gather", lambda x: dist.all_gather_coalesced([[torch.zeros(4)], [torch.zeros(4)]], [x]), joined
    yield "all_gather", lambda x: wait(functional_collectives.all_gather_tensor(x, 0, world)), joined
    for name in sorted({"all_gather_into_tensor", "all_gather_single"} & set(dir(dist))):
        yield "all_gather", lambda x, name=name: getattr(dist, name)(torch.zeros(8), x), joined
        yield "all_gather", lambda x, name=name: run_coalesced(getattr(dist, name), torch.zeros(8), x), joined
    for name in sorted({"reduce_scatter_tensor", "reduce_scatter_single"} & set(dir(dist))):
        yield "reduce_scatter", lambda x, name=name: getattr(dist, name)(torch.zeros(2), x), scattered
        yield "reduce_scatter", lambda x, name=name: run_coalesced(getattr(dist, name), torch.zeros(2), x), scattered
    yield "reduce_scatter", lambda x: wait(functional_collectives.reduce_scatter_tensor(x, "sum", 0, world)), scattered
    yield "all_to_all", lambda x: dist.all_to_all_single(torch.zeros(4), x), exchanged
    if torch.__version__ >= "2.13":  # Gloo has gained these.
        yield "reduce_scatter", lambda x: dist.reduce_scatter(torch.zeros(2), list(x.chunk(2))), scattered
        yield "all_to_all", lambda x: dist.all_to_all(list(torch.zeros(2, 2)), list(x.chunk(2))), exchanged
    yield "broadcast", lambda x: dist.broadcast(x, 1), get_data(1)
    yield "reduce", lambda x: dist.reduce(x, 1), total if rank else None
    yield "gather", lambda x: dist.gather(x, list(torch.zeros(2, 4)) if rank else None, 1), joined if rank else None
    yield (
        "scatter",
        lambda x: dist.scatter(torch.zeros(2), list(x.chunk(2)) if rank else None, 1),
        get_data(1).chunk(2)[rank],
    )
    yield (
        "receive",
        lambda x: exchange(lambda: dist.send(x, peer), lambda: dist.recv(torch.zeros(4), peer)),
        get_data(peer),
    )
    yield "receive", lambda x: exchange(lambda: dist.send(x, peer), lambda: dist.recv(torch.zeros(4))), get_data(peer)
    yield "receive", lambda x: run_batch(x, torch.zeros(4)), get_data(peer)
    yield "barrier", lambda x: dist.barrier(), None
    yield "barrier", lambda x: dist.monitored_barrier(), None


def test_every_collective_leaves_an_entry(tmp_path):
    def check(rank):
        model = Lambda(lambda function: function(get_data(rank)) is None)
        recorder = Recorder(tmp_path, model)
        for step, (operation, function, result) in enumerate(list_cases(rank)):
            with recorder.step():
                model(function)
            trace = Trace(tmp_path, step, rank)
            (call,) = [each for each in trace.list_calls("collective") if each.collective.operation == operation]
            assert call.parent is trace.calls[0] and call.collective.group == [0, 1]
            assert (result is not None) == ("output.0" in call.slots), (step, operation)
            if result is not None:
                assert_statistics(call["output.0"], result)
            for each in trace.list_calls("collective"):
                if each.collective.operation not in ("receive", "barrier") and (
                    rank or operation not in ("broadcast", "scatter")
                ):
                    assert_statistics(each["input.0"], get_data(rank))
                if each.collective.operation in ("send", "broadcast", "reduce", "gather", "scatter"):
                    assert each.collective.peer == (1 - rank if operation == "receive" else 1)

    run_ranks(tmp_path, check)


def test_every_communicating_operator_of_c10d_has_a_signature():
    from rankdiff_record.collectives import SIGNATURES

    schemas = [each for each in torch._C._jit_get_all_schemas() if each.name.startswith("c10d::")]
    assert {each.name.removeprefix("c10d::") for each in schemas if "ProcessGroup" in str(each)} <= set(SIGNATURES)


def test_groups_reductions_and_objects(tmp_path):
    def check(rank):
        model, group = Lambda(lambda: None), dist.new_group([1, 2])
        recorder = Recorder(tmp_path, model)
        with recorder.step():
            model()
            dist.all_gather_object([None] * 3, {"rank": rank})
            dist.broadcast_object_list(["text"], 0)
            if rank:
                dist.all_reduce(get_data(rank), dist.ReduceOp.MAX, group)
                dist.broadcast(get_data(rank), 2, group)
                # As vLLM's stateless groups are, it is now unknown to torch.distributed.
                del dist.distributed_c10d._world.pg_group_ranks[group]
                group.allreduce([get_data(rank)]).wait()
        collectives = [call.collective for call in Trace(tmp_path, 0, rank).list_calls("collective")]
        expected = [("all_reduce", 2, [1, 2], -1), ("broadcast", 0, [1, 2], 2), ("all_reduce", 0, [], -1)]
        assert [(each.function, each.reduction, each.group, each.peer) for each in collectives] == (
            expected if rank else []
        )

    run_ranks(tmp_path, check, 3)


def test_a_coalesced_receive_is_measured_when_its_batch_completes(tmp_path, monkeypatch):
    """As on NCCL, the receive has no work of its own, and the end of the batch returns one."""
    works = []
    monkeypatch.setattr(dist.ProcessGroup, "_start_coalescing", lambda *_: None)
    monkeypatch.setattr(dist.ProcessGroup, "_end_coalescing", lambda *_: works[0])
    monkeypatch.setattr(compat, "unbox_work", lambda _: None)

    def check(rank):
        model, buffer = Lambda(lambda: None), torch.zeros(4)
        if rank == 0:
            time.sleep(0.2)
            dist.send(get_data(0), 1)
            return
        with Recorder(tmp_path, model).step():
            model()
            with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as batch:
                works.append(dist.irecv(buffer, 0))
            batch.wait()
            buffer.zero_()
        assert_statistics(Trace(tmp_path, 0, 1).get_call("collective")["output.0"], get_data(0))

    run_ranks(tmp_path, check)


def test_a_result_that_was_overwritten_unobserved_is_absent(tmp_path):
    def check(rank):
        model, data = Lambda(lambda: None), get_data(rank)
        with Recorder(tmp_path, model).step():
            model()
            dist.all_reduce(data, async_op=True).get_future().wait()
            data.zero_()
        assert list(Trace(tmp_path, 0, rank).get_call("collective").slots) == ["input.0"]

    run_ranks(tmp_path, check)
