"""Trains the small transformer under a layout, and writes every rank's dump of every step."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from .layers import (
    Backward,
    Result,
    make_layer_norm,
    make_linear,
    make_transformer_layer,
    run_layers,
    softmax,
    to_matrix,
    to_sequence,
    transpose,
)
from .records import Array, Tensor, make_forward_entry, make_scalar
from .settings import BATCH, SEQUENCE, Settings
from .stage import Stage
from .tape import Phase

LEARNING_RATE = 0.01

Weights = dict[str, Array]


def make_batches(settings: Settings, step: int, replica: int) -> tuple[Tensor, Tensor]:
    """Returns tokens and labels. Micro-batch k of replica d is micro-batch k * dp + d of a single device."""
    random = np.random.default_rng([settings.seed, step])
    data = random.integers(settings.vocabulary, size=(settings.micro_batches, 2, 1, SEQUENCE, BATCH))
    return Tensor(data[replica :: settings.dp, 0]), Tensor(data[replica :: settings.dp, 1])


def encode_one_hot(settings: Settings, token_ids: Tensor) -> Array:
    """Encodes `token_ids` over each rank's shard of the vocabulary."""
    shards = np.arange(settings.vocabulary).reshape(settings.tp, 1, 1, -1)
    return np.equal(token_ids.values[..., None], shards).astype(np.float32)


def run_embedding(stage: Stage, token_ids: Tensor) -> Result:
    path, settings, tape = "embedding.word_embeddings", stage.settings, stage.tape
    name = tape.enter_module(path, "VocabParallelEmbedding")
    weight = stage.create_parameter(f"{path}.weight", (settings.vocabulary, settings.hidden), 0.5, split=0)
    one_hot_ids = to_matrix(token_ids.view(encode_one_hot(settings, token_ids)))
    part = Tensor(to_sequence(one_hot_ids @ weight.values))
    tape.record_api("Functional.embedding", [token_ids, weight], [part])
    y = stage.all_reduce(part)
    tape.exit_module(make_forward_entry([token_ids], [y]) | {"parameters": {"weight": weight}})

    def backward(dy: Tensor) -> Tensor:
        tape.enter_backward(name)
        stage.accumulate_gradients(name, weight=(weight, Tensor(transpose(one_hot_ids) @ to_matrix(dy))))
        tape.exit_module({"input": [dy]})
        return dy

    return y, backward


def run_cross_entropy(stage: Stage, logits: Tensor, labels: Tensor) -> Result:
    """The vocabulary-parallel loss of each token."""
    tape, one_hot_labels = stage.tape, encode_one_hot(stage.settings, labels)
    powers = Tensor(np.exp(logits.values))
    tape.record_api("Torch.exp", [logits], [powers])
    part = Tensor(powers.values.sum(axis=-1))
    tape.record_api("Tensor.sum", [powers], [part], dim=make_scalar(-1))
    total = stage.all_reduce(part)
    logarithm = Tensor(np.log(total.values))
    tape.record_api("Torch.log", [total], [logarithm])
    label_logits = stage.all_reduce(Tensor((logits.values * one_hot_labels).sum(axis=-1)))
    loss = Tensor(logarithm.values - label_logits.values)
    tape.record_api("Tensor.__sub__", [logarithm, label_logits], [loss])

    def backward(d_loss: Tensor) -> Tensor:
        error, weight = Tensor(softmax(logits.values, (1, -1)) - one_hot_labels), d_loss.view(d_loss.values[..., None])
        d_logits = Tensor(error.values * weight.values)
        tape.record_api("Tensor.mul_", [error, weight], [d_logits])
        return d_logits

    return loss, backward


def run_mean_loss(stage: Stage, loss: Tensor) -> Tensor:
    """Ends the forward pass and starts the backward one. As in Megatron, a replica averages its own micro-batches."""
    tape, count = stage.tape, SEQUENCE * BATCH * len(loss.values)
    total = Tensor(loss.values.sum(axis=(2, 3)))
    call = tape.record_api("Tensor.sum", [loss], [total])
    tape.phase = Phase.BACKWARD
    gradient = Tensor(np.full_like(loss.values[:1], 1 / count))
    tape.record_api_backward(call, [Tensor(gradient.values[:, :, 0, 0])], [gradient])
    return gradient


def run_stage(stage: Stage, incoming: Tensor | None, token_ids: Tensor, labels: Tensor) -> Result:
    """Every stage calls the model and its decoder. Only the first has the embedding, and only the last the loss."""
    tape, settings = stage.tape, stage.settings
    is_last = stage.index == settings.pp - 1
    if incoming:
        stage.receive(incoming, stage.index - 1)
    model = tape.enter_module("", "GPTModel")
    x, embedding_backward = run_layers([], incoming) if incoming else run_embedding(stage, token_ids)
    decoder = tape.enter_module("decoder", "TransformerBlock")
    layers = [make_transformer_layer(stage, f"decoder.layers.{index}") for index in range(len(stage.layers))]
    hidden, decoder_backward = run_layers(layers + [make_layer_norm(stage, "decoder.final_layernorm")] * is_last, x)
    tape.exit_module(make_forward_entry([], [hidden], hidden_states=None if incoming else x))
    logits = make_linear(stage, "output_layer", settings.hidden, settings.vocabulary)
    y, head_backward = run_layers([logits, partial(run_cross_entropy, stage, labels=labels)] if is_last else [], hidden)
    tape.exit_module(make_forward_entry([token_ids], [y], labels=labels))
    if not is_last:
        stage.send(y, stage.index + 1)

    def backward(dy: Tensor) -> Tensor:
        tape.phase = Phase.BACKWARD
        if not is_last:
            stage.receive(dy, stage.index + 1)
        tape.enter_backward(model)
        d_hidden = head_backward(dy)
        tape.enter_backward(decoder)
        dx = decoder_backward(d_hidden)
        tape.exit_module({"input": [d_hidden]})
        embedding_backward(dx)
        tape.exit_module({"input": [dy]})
        if incoming:
            stage.send(dx, stage.index - 1)
        tape.phase = Phase.FINISH
        stage.reduce_gradients()
        return dx

    return y, backward


@np.errstate(all="ignore")  # injected faults overflow
def run_replica(settings: Settings, root: Path, step: int, updates: Weights, replica: int) -> Weights:
    """Writes one replica's dumps of one step, and returns its gradients."""
    token_ids, labels = make_batches(settings, step, replica)
    pending: list[tuple[Stage, Backward]] = []
    x = None
    for index in range(settings.pp):
        stage = Stage(settings, index, replica, updates)
        x, backward = run_stage(stage, x, token_ids, labels)
        pending.append((stage, backward))
    assert x
    gradient = run_mean_loss(pending[-1][0], x)
    gradients: Weights = {}
    while pending:
        stage, backward = pending.pop()
        gradient = backward(gradient)
        directories = [root / f"step{step}" / f"rank{rank}" for rank in stage.ranks]
        stage.tape.write(directories, len(token_ids.values), settings.pp - 1 - stage.index)
        gradients |= stage.gradients
    return gradients


def write_run(settings: Settings, root: Path, workers: int = 1) -> None:
    updates: Weights = {}
    with ProcessPoolExecutor(min(workers, settings.dp)) as pool:
        for step in range(settings.steps):
            job = partial(run_replica, settings, root, step, updates)
            replicas = list(pool.map(job, range(settings.dp)) if workers > 1 else map(job, range(settings.dp)))
            updates = {
                key: updates.get(key, 0) - LEARNING_RATE * np.mean([gradients[key] for gradients in replicas], axis=0)
                for key in replicas[0]
            }
