"""One pipeline stage of one replica: its weight shards, its collectives and its faults."""

import zlib
from collections.abc import Mapping

import numpy as np

from .records import Array, Entry, Tensor, compute_group_id, make_process_group, make_rank_column, make_scalar
from .settings import FAULTS, Settings
from .tape import Name, Tape

GRADIENT_BUFFER = "/opt/model/param_and_grad_buffer.py"


class Parameter(Tensor):
    def __init__(self, values: Array, key: str, split: int | None) -> None:
        super().__init__(values)
        self.key = key
        self.split = split


class Stage:
    def __init__(self, settings: Settings, index: int, replica: int, updates: Mapping[str, Array]) -> None:
        """`updates` has the accumulated change of each full weight from earlier steps."""
        self.settings, self.index, self.replica, self.updates = settings, index, replica, updates
        self.ranks = settings.get_tp_ranks(index, replica)
        self.layers = settings.get_stage_layers(index)
        self.tape = Tape()
        self.gradients: dict[str, Array] = {}  # of full weights, summed over the micro-batches
        self.flat_gradients: list[Array] = []  # the same gradients, flattened, for each rank

    def get_global_path(self, path: str) -> str:
        """Megatron numbers each stage's layers from 0."""
        words = path.split(".")
        return ".".join(str(self.layers[int(word)]) if word.isdigit() else word for word in words)

    def create_parameter(
        self, path: str, shape: tuple[int, ...], std: float, split: int | None = None, mean: float = 0
    ) -> Parameter:
        key = self.get_global_path(path)
        random = np.random.default_rng([self.settings.seed, zlib.crc32(key.encode())])
        full_values = (random.normal(mean, std, shape) + self.updates.get(key, 0)).astype(np.float32)
        values = (
            full_values[None, None] if split is None else np.stack(np.split(full_values, self.settings.tp, split))[None]
        )
        if path.endswith(".weight") and self.has_fault("replica_drift", path.removesuffix(".weight")):
            values, faulty_values = self.copy_for_fault(values)
            faulty_values *= np.float32(1.01)
        return Parameter(values, key, split)

    def accumulate_gradients(self, module: Name, **gradients: tuple[Parameter, Tensor]) -> None:
        """Adds each micro-batch's gradients to the running sums, which msprobe records."""
        entry = {}
        for name, (parameter, gradient) in gradients.items():
            running = gradient.values.cumsum(axis=0)
            total = Tensor(running)
            before = np.concatenate([Tensor(np.zeros_like(running[:1])).statistics, total.statistics[:-1]])
            self.tape.record_api("Tensor.add_", [Tensor(running, before), gradient], [total])
            entry[name] = [total]
            last = running[-1].copy()
            full_values = last[0] if parameter.split is None else np.concatenate(last, parameter.split)
            self.gradients[parameter.key] = full_values
            self.flat_gradients.append(np.broadcast_to(last.reshape(len(last), -1), (self.settings.tp, last[0].size)))
        self.tape.record_parameter_gradients(module, entry)

    def all_reduce(self, part: Tensor) -> Tensor:
        if self.settings.tp == 1:
            return part
        total = Tensor(part.values.sum(axis=1, keepdims=True))
        group = make_process_group([self.ranks])
        self.tape.record_api("Distributed.all_reduce", [part], [total, group], group=group)
        return total

    def send(self, tensor: Tensor, stage: int) -> None:
        self.record_point_to_point("isend", tensor, stage)

    def receive(self, tensor: Tensor, stage: int) -> None:
        """Records zeros, because msprobe reads the buffer before it is filled."""
        self.record_point_to_point("irecv", Tensor(np.zeros_like(tensor.values[:1, :1])), stage)

    def record_point_to_point(self, operation: str, tensor: Tensor, stage: int) -> None:
        pipelines = zip(*(self.settings.get_tp_ranks(other, self.replica) for other in range(self.settings.pp)))
        request: Entry = {
            "class_type": "torch.distributed.P2POp",
            "tensor": tensor,
            "op": operation,
            "peer": make_rank_column(self.settings.get_tp_ranks(stage, self.replica)),
            "tag": 0,
            "group_id": make_rank_column(map(compute_group_id, pipelines)),
        }
        self.tape.record_api("Distributed.batch_isend_irecv", [[request]], [[request]])

    def reduce_gradients(self) -> None:
        """Megatron's all-reduce over the replicas is recorded before it runs, so its output is its input."""
        dp = self.settings.dp
        if dp == 1:
            return
        buffer = Tensor(np.concatenate(self.flat_gradients, axis=1)[None])
        scaled = Tensor(buffer.values / np.float32(dp))
        self.tape.record_api("Tensor.__imul__", [buffer, make_scalar(1 / dp)], [scaled], GRADIENT_BUFFER)
        group = make_process_group(list(zip(*(self.settings.get_tp_ranks(self.index, other) for other in range(dp)))))
        self.tape.record_api("Distributed.all_reduce", [scaled], [scaled, group], GRADIENT_BUFFER, group=group)

    def has_fault(self, kind: str, path: str) -> bool:
        fault = self.settings.fault
        return (
            fault is not None
            and fault.kind == kind
            and fault.rank in self.ranks
            and self.get_global_path(path) == f"decoder.layers.{fault.layer}.{FAULTS[kind]}"
        )

    def copy_for_fault(self, values: Array) -> tuple[Array, Array]:
        """Returns a copy of `values` with separate storage per rank, and a view of the faulty rank's part."""
        assert self.settings.fault
        copy = np.broadcast_to(values, (len(values), self.settings.tp, *values.shape[2:])).copy()
        return copy, copy[:, self.settings.fault.rank - self.ranks.start]
