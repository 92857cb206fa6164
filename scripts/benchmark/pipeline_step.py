"""Records one training step of a Llama under tensor and pipeline parallelism, on CPU ranks that it forks.

It uses whichever rankdiff_record is on the path, so that each release's recorder sees the same job.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from rankdiff_record import Recorder

LAYERS, TP, PP, MICRO_BATCHES = 32, 2, 2, 8
HIDDEN, HEAD_WIDTH, VOCABULARY, LENGTH = 64, 8, 256, 128


class AllReduce(torch.autograd.Function):  # type: ignore[misc]
    """Sums a tensor over `group` or, with `is_backward`, its gradient."""

    @staticmethod
    def forward(context: Any, tensor: Any, group: Any, is_backward: bool) -> Any:
        context.group = group if is_backward else None
        tensor = tensor.clone()
        if not is_backward:
            dist.all_reduce(tensor, group=group)
        return tensor

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        if context.group is not None:
            gradient = gradient.clone()
            dist.all_reduce(gradient, group=context.group)
        return gradient, None, None


class ParallelLinear(nn.Module):  # type: ignore[misc]
    """Shards its weight along `dimension`: 0 for the outputs, 1 for the inputs."""

    def __init__(self, input_width: int, output_width: int, dimension: int, group: Any) -> None:
        super().__init__()
        self.dimension, self.group = dimension, group
        weight = torch.randn(output_width, input_width) / (2 * input_width**0.5)
        self.weight = nn.Parameter(weight.chunk(TP, dimension)[dist.get_rank(group)].clone())

    def forward(self, x: Any) -> Any:
        if self.dimension == 0:
            return functional.linear(AllReduce.apply(x, self.group, True), self.weight)
        return AllReduce.apply(functional.linear(x, self.weight), self.group, False)


class Norm(nn.Module):  # type: ignore[misc]
    """With `divides`, it differs by round-off."""

    def __init__(self, divides: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(HIDDEN))
        self._divides = divides

    def forward(self, x: Any) -> Any:
        mean = x.square().mean(-1, keepdim=True) + 1e-5
        return self.weight * (x / mean.sqrt() if self._divides else x * mean.rsqrt())


class Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, group: Any) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (ParallelLinear(HIDDEN, HIDDEN, axis, group) for axis in (0, 0, 0, 1))

    def forward(self, x: Any) -> Any:
        heads = (linear(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        return self.o(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


class Mlp(nn.Module):  # type: ignore[misc]
    def __init__(self, group: Any) -> None:
        super().__init__()
        self.gate, self.up = (ParallelLinear(HIDDEN, 3 * HIDDEN, 0, group) for _ in range(2))
        self.down = ParallelLinear(3 * HIDDEN, HIDDEN, 1, group)

    def forward(self, x: Any) -> Any:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, group: Any, divides: bool) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = Norm(divides), Attention(group), Norm(divides), Mlp(group)

    def forward(self, x: Any) -> Any:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def build_stage(stage: int, group: Any, divides: bool) -> Any:
    torch.manual_seed(stage)
    model = nn.Sequential()
    if stage == 0:
        model.embed = nn.Embedding(VOCABULARY, HIDDEN)
    model.layers = nn.Sequential(*(Layer(group, divides) for _ in range(LAYERS // PP)))
    if stage == PP - 1:
        model.norm, model.head = Norm(divides), nn.Linear(HIDDEN, VOCABULARY, bias=False)
    return model


def receive_activation(source: int) -> Any:
    tensor = torch.empty(1, LENGTH, HIDDEN)
    dist.recv(tensor, source)
    return tensor


def run_micro_batch(model: Any, tokens: Any, rank: int) -> None:
    stage = rank // TP
    inputs = tokens[:, :-1] if stage == 0 else receive_activation(rank - TP).requires_grad_()
    outputs = model(inputs)
    if stage == PP - 1:
        (functional.cross_entropy(outputs.flatten(0, 1), tokens[0, 1:]) / MICRO_BATCHES).backward()
    else:
        dist.send(outputs.detach(), rank + TP)
        outputs.backward(receive_activation(rank + TP))
    if stage > 0:
        dist.send(inputs.grad, rank - TP)


def run_rank(rank: int, store: Path, output_directory: Path, divides: bool) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=TP * PP)
    group, _ = dist.new_subgroups(TP)
    model = build_stage(rank // TP, group, divides)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(PP)
    with Recorder(output_directory, model, optimizer).step():
        for tokens in torch.randint(VOCABULARY, (MICRO_BATCHES, 1, LENGTH + 1)):
            run_micro_batch(model, tokens, rank)
        optimizer.step()
    dist.destroy_process_group()


def main(output_directory: Path) -> None:
    """Writes the runs `golden` and `target`, which differ by round-off."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for name in "golden", "target":
        with tempfile.TemporaryDirectory() as directory:
            arguments = Path(directory, "store"), output_directory / name, name == "target"
            torch.multiprocessing.start_processes(run_rank, arguments, TP * PP, start_method="fork")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
