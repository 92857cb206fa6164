"""A job that does not mention the recorder. Its argument is a factor for the last layer's output."""

import sys

import torch
import torch.distributed as dist
from torch import nn


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))


def generate_batch(step):
    return torch.randn(24, 16, generator=torch.Generator().manual_seed(step))


def compute_loss(model, batch):
    return model(batch).square().mean()


def train_with_accumulation(model):
    """Each rank has two micro-batches, and evaluates before each step."""
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        with torch.no_grad():
            model(torch.ones(4, 16))
        optimizer.zero_grad()
        for micro_batch in generate_batch(step).chunk(world_size)[rank].chunk(2):
            (compute_loss(model, micro_batch) / 2).backward()
        optimizer.step()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    network = build_model()
    network[2].register_forward_hook(lambda module, args, output: output * float(sys.argv[1]))
    train_with_accumulation(nn.parallel.DistributedDataParallel(network))
    dist.destroy_process_group()
