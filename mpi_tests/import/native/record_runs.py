"""Records the runs of mpi_tests/data/native_runs.tar.xz. Usage: record_runs.py OUTPUT_DIRECTORY"""

import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from rankdiff_record import Recorder

WIDTH = 12


class SplitAttention(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        for projection, part in zip(self.children(), weight.chunk(3)):
            projection.weight.data.copy_(part)

    def forward(self, x):
        return self.q(x) * self.k(x) + self.v(x)


class FusedAttention(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.qkv.weight.data.copy_(weight)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return q * k + v


class Net(nn.Module):
    def __init__(self, attention_type):
        super().__init__()
        torch.manual_seed(0)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.head = nn.Linear(WIDTH, WIDTH, bias=False)
        self.attention = attention_type(torch.randn(3 * WIDTH, WIDTH) / 4)

    def forward(self, x, mask):
        return self.attention(self.norm(x).relu()) @ self.head.weight + mask.exp()


def create_batch(index):
    return torch.randn(10, WIDTH, generator=torch.Generator().manual_seed(index))


def record_training(directory, attention_type, step_count=1, modules=None):
    model = Net(attention_type)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    recorder = Recorder(directory, model, modules=modules)
    for _ in range(step_count):
        with recorder.step():
            for index in range(2):
                model(create_batch(index), torch.full((WIDTH,), -torch.inf)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def record_pipeline_stage(rank, directory, rendezvous_file):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous_file}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Recorder(directory, model).step():
        if rank == 0:
            outputs = [model(create_batch(index)) for index in range(2)]
            gradients = [torch.empty_like(output) for output in outputs]
            for output, gradient in zip(outputs, gradients):
                dist.send(output.detach(), 1)
                dist.recv(gradient, 1)
            for output, gradient in zip(outputs, gradients):
                output.backward(gradient)
        else:
            for _ in range(2):
                received = torch.empty(10, WIDTH)
                dist.recv(received, 0)
                model(received.requires_grad_()).square().mean().backward()
                dist.send(received.grad, 0)
        dist.all_reduce(torch.ones(1))
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    record_training(output_directory / "split", SplitAttention, step_count=2)
    record_training(output_directory / "fused", FusedAttention)
    record_training(output_directory / "filtered", SplitAttention, modules="attention")
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments = (output_directory / "pipeline", Path(temporary_directory, "rendezvous"))
        torch.multiprocessing.spawn(record_pipeline_stage, arguments, nprocs=2)
