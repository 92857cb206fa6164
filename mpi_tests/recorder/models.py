"""Small models, and a way to run a function on forked ranks."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

WIDTH, VOCABULARY_SIZE = 32, 48


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0)
        self.gate, self.up, self.down = nn.Linear(WIDTH, 64), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH, bias=False)
        self.act = nn.SiLU()

    def forward(self, x):
        normed = self.norm(x)
        return x + self.drop(self.down(self.act(self.gate(normed)) * self.up(normed))) + 0.1 * normed


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(VOCABULARY_SIZE, WIDTH), nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCABULARY_SIZE, bias=False)

    def call_block(self, block, x):
        return block(x)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.layers:
            x = self.call_block(block, x)
        return self.head(x)


class Lambda(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def build_model():
    torch.manual_seed(0)
    return LanguageModel()


def get_tokens(index):
    return torch.randint(VOCABULARY_SIZE, (2, 13), generator=torch.Generator().manual_seed(index))


def compute_loss(model, index=0):
    tokens = get_tokens(index)
    return functional.cross_entropy(model(tokens[:, :-1]).float().flatten(0, 1), tokens[:, 1:].flatten())


def copy_weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def copy_gradients(model):
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def run_rank(rank, store_path, world_size, function):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store_path}", rank=rank, world_size=world_size)
    function(rank)
    dist.barrier()


def run_ranks(directory, function, world_size=2):
    """Calls function(rank) in each process. A failed assertion there fails the test."""
    store_path = directory / f"store-{os.urandom(4).hex()}"
    torch.multiprocessing.start_processes(run_rank, (store_path, world_size, function), world_size, start_method="fork")
