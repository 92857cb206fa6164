"""Small models. Each has a second set of kernels that is mathematically equal to the first, but rounds differently."""

import math
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor, nn
from torch.nn import functional

CLASS_COUNT = 96  # Also the vocabulary size.
HEAD_WIDTH = 16
CHANNEL_COUNT = 3


class Architecture(StrEnum):
    ATTENTION = "attention"
    EXPERTS = "experts"
    STATE_SPACE = "state space"
    CONVOLUTION = "convolution"


@dataclass(frozen=True)
class ModelConfig:
    architecture: Architecture = Architecture.ATTENTION
    width: int = 32
    layer_count: int = 2
    has_bias: bool = False
    has_tied_head: bool = False
    uses_fused_kernels: bool = False
    seed: int = 0


class Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.is_fused, self.scaling = config.uses_fused_kernels, HEAD_WIDTH**-0.5
        self.query, self.key, self.value, self.output = (
            nn.Linear(config.width, config.width, config.has_bias) for _ in range(4)
        )

    def forward(self, x: Tensor) -> Tensor:
        projections = self.query, self.key, self.value
        query, key, value = (linear(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for linear in projections)
        if self.is_fused:
            context = functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=self.scaling)
        else:
            scores = query @ key.mT * self.scaling
            scores = scores + torch.full_like(scores[0, 0], -math.inf).triu(1)
            context = scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
        return self.output(context.transpose(1, 2).flatten(2))


class StateSpace(nn.Module):  # type: ignore[misc]
    """The recurrence state[t] = exp(-rate) * state[t - 1] + input[t], as a prefix sum or as a matrix product."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.is_fused, self.rate = config.uses_fused_kernels, nn.Parameter(torch.linspace(0.05, 0.4, config.width))
        self.input, self.gate, self.output = (nn.Linear(config.width, config.width, config.has_bias) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        inputs, positions = self.input(x), torch.arange(x.shape[1])
        if self.is_fused:
            decay = torch.exp(-positions[:, None] * self.rate.float())
            states = (decay * (inputs / decay).cumsum(1)).to(inputs.dtype)
        else:
            distances = (positions[:, None] - positions).clamp(min=0)
            kernel = torch.exp(-self.rate.float()[:, None, None] * distances).tril()
            states = torch.einsum("cts,bsc->btc", kernel.to(inputs.dtype), inputs)
        return self.output(states * self.gate(x).sigmoid())


def apply_silu(x: Tensor, is_fused: bool) -> Tensor:
    return functional.silu(x) if is_fused else x * x.sigmoid()


class FeedForward(nn.Module):  # type: ignore[misc]
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.is_fused = config.uses_fused_kernels
        self.gate, self.up = (nn.Linear(config.width, 2 * config.width, config.has_bias) for _ in range(2))
        self.down = nn.Linear(2 * config.width, config.width, config.has_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(apply_silu(self.gate(x), self.is_fused) * self.up(x))


class MixtureOfExperts(nn.Module):  # type: ignore[misc]
    """Routes each token to 2 of 4 experts."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.router = nn.Linear(config.width, 4, bias=False)
        self.experts = nn.ModuleList(FeedForward(config) for _ in range(4))

    def select_experts(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        top_scores, indices = scores.topk(2)
        return top_scores.softmax(-1), indices

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weights, indices = self.select_experts(self.router(tokens))
        result = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            rows, choices = torch.where(indices == index)
            result = result.index_add(0, rows, (expert(tokens[rows]) * weights[rows, choices, None]).to(result.dtype))
        return result.view_as(x)


class DecoderLayer(nn.Module):  # type: ignore[misc]
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.mixer_norm = nn.LayerNorm(config.width, bias=config.has_bias)
        self.mixer = (StateSpace if config.architecture is Architecture.STATE_SPACE else Attention)(config)
        self.mlp_norm = nn.LayerNorm(config.width, bias=config.has_bias)
        self.mlp = (MixtureOfExperts if config.architecture is Architecture.EXPERTS else FeedForward)(config)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class LanguageModel(nn.Module):  # type: ignore[misc]
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(CLASS_COUNT, config.width)
        nn.init.normal_(self.embedding.weight, std=config.width**-0.5)
        self.layers = nn.Sequential(*(DecoderLayer(config) for _ in range(config.layer_count)))
        self.norm = nn.LayerNorm(config.width, bias=config.has_bias)
        self.head = nn.Linear(config.width, CLASS_COUNT, bias=False)
        if config.has_tied_head:
            self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.layers(self.embedding(tokens))))


class ResidualBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.is_fused, self.norm = config.uses_fused_kernels, nn.GroupNorm(4, config.width)
        self.spatial = nn.Conv2d(config.width, config.width, 3, padding=1, bias=config.has_bias)
        self.pointwise = nn.Conv2d(config.width, config.width, 1, bias=config.has_bias)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.pointwise(apply_silu(self.spatial(self.norm(x)), self.is_fused))


class ImageClassifier(nn.Module):  # type: ignore[misc]
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.stem = nn.Conv2d(CHANNEL_COUNT, config.width, 3, padding=1)
        self.layers = nn.Sequential(*(ResidualBlock(config) for _ in range(config.layer_count)))
        self.head = nn.Linear(config.width, CLASS_COUNT)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.layers(self.stem(images)).mean((2, 3)))


def build_model(config: ModelConfig) -> nn.Module:
    """The weights do not depend on `config.uses_fused_kernels`."""
    torch.manual_seed(config.seed)
    return (ImageClassifier if config.architecture is Architecture.CONVOLUTION else LanguageModel)(config)


def compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float().flatten(0, -2), labels.flatten())
