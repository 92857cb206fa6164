"""A small Megatron-like transformer, computed in fp32, so that layouts differ by real round-off error.

Each function runs one module's forward pass, and returns its output with the function that runs its backward pass.
"""

from collections.abc import Callable, Sequence

import numpy as np

from .records import Array, Tensor, make_forward_entry, make_scalar
from .settings import BATCH, HEAD_SIZE, SEQUENCE
from .stage import Stage
from .tape import Name

Backward = Callable[[Tensor], Tensor]
Result = tuple[Tensor, Backward]
Layer = Callable[[Tensor], Result]


def to_matrix(tensor: Tensor) -> Array:
    """Reshapes the tensor to a matrix with one row per token."""
    return tensor.values.reshape(*tensor.values.shape[:2], SEQUENCE * BATCH, -1)


def to_sequence(matrix: Array) -> Array:
    return matrix.reshape(*matrix.shape[:2], SEQUENCE, BATCH, -1)


def transpose(matrix: Array) -> Array:
    return matrix.swapaxes(-1, -2)


def run_layers(layers: Sequence[Layer], x: Tensor) -> Result:
    backwards = []
    for layer in layers:
        x, backward = layer(x)
        backwards.append(backward)

    def run_backward(gradient: Tensor) -> Tensor:
        while backwards:
            gradient = backwards.pop()(gradient)
        return gradient

    return x, run_backward


def close_module(stage: Stage, name: Name, x: Tensor, result: Result, **parameters: Tensor) -> Result:
    y, backward = result
    stage.tape.exit_module(make_forward_entry([x], [y]) | ({"parameters": parameters} if parameters else {}))

    def run_backward(gradient: Tensor) -> Tensor:
        stage.tape.enter_backward(name)
        produced = backward(gradient)
        stage.tape.exit_module({"input": [gradient], "output": [produced]})
        return produced

    return y, run_backward


def make_module(stage: Stage, path: str, kind: str, *layers: Layer) -> Layer:
    return lambda x: close_module(stage, stage.tape.enter_module(path, kind), x, run_layers(layers, x))


def make_layer_norm(stage: Stage, path: str) -> Layer:
    def run(x: Tensor) -> Result:
        name = stage.tape.enter_module(path, "LayerNorm")
        hidden = stage.settings.hidden
        weight = stage.create_parameter(f"{path}.weight", (hidden,), 0.02, mean=1)
        bias = stage.create_parameter(f"{path}.bias", (hidden,), 0.02)
        epsilon = 0.1 if stage.has_fault("norm_eps", path) else 1e-5
        centered = to_matrix(x) - to_matrix(x).mean(axis=-1, keepdims=True)
        scale = 1 / np.sqrt(np.square(centered).mean(axis=-1, keepdims=True) + np.float32(epsilon))
        normalized = centered * scale
        y = Tensor(to_sequence(normalized * weight.values[:, :, None] + bias.values[:, :, None]))
        call = stage.tape.record_api(
            "Functional.layer_norm", [x, [make_scalar(hidden)], weight, bias, make_scalar(epsilon)], [y]
        )

        def backward(dy: Tensor) -> Tensor:
            d_normalized = to_matrix(dy) * weight.values[:, :, None]
            projection = normalized * (d_normalized * normalized).mean(axis=-1, keepdims=True)
            dx = Tensor(to_sequence(scale * (d_normalized - d_normalized.mean(axis=-1, keepdims=True) - projection)))
            d_weight, d_bias = Tensor((to_matrix(dy) * normalized).sum(axis=2)), Tensor(to_matrix(dy).sum(axis=2))
            stage.tape.record_api_backward(call, [dy], [dx, d_weight, d_bias])
            stage.accumulate_gradients(name, weight=(weight, d_weight), bias=(bias, d_bias))
            return dx

        return close_module(stage, name, x, (y, backward), weight=weight, bias=bias)

    return run


def make_linear(stage: Stage, path: str, inputs: int, outputs: int, is_row_parallel: bool = False) -> Layer:
    """Megatron's ColumnParallelLinear, or its RowParallelLinear."""

    def run(x: Tensor) -> Result:
        tape = stage.tape
        name = tape.enter_module(path, "RowParallelLinear" if is_row_parallel else "ColumnParallelLinear")
        weight = stage.create_parameter(f"{path}.weight", (outputs, inputs), inputs**-0.5, split=int(is_row_parallel))
        bias = stage.create_parameter(f"{path}.bias", (outputs,), 0.02, split=None if is_row_parallel else 0)
        weight_t = weight.view(transpose(weight.values))
        tape.record_api("Tensor.t", [weight], [weight_t])
        matmul_output = Tensor(inject_faults(stage, path, to_sequence(to_matrix(x) @ weight_t.values)))
        tape.record_api("Torch.matmul", [x, weight_t], [matmul_output])
        if is_row_parallel and not stage.has_fault("no_allreduce", path):
            matmul_output = stage.all_reduce(matmul_output)
        y = Tensor(matmul_output.values + bias.values[:, :, None, None])
        tape.record_api("Tensor.__add__", [matmul_output, bias], [y])

        def backward(dy: Tensor) -> Tensor:
            dx = Tensor(to_sequence(to_matrix(dy) @ weight.values))
            tape.record_api("Tensor.matmul", [dy, weight], [dx])
            dx = dx if is_row_parallel else stage.all_reduce(dx)
            flat, dy_t = dy.view(to_matrix(dy)), dy.view(transpose(to_matrix(dy)))
            tape.record_api("Tensor.t", [flat], [dy_t])
            d_weight, d_bias = Tensor(dy_t.values @ to_matrix(x)), Tensor(flat.values.sum(axis=2))
            tape.record_api("Tensor.matmul", [dy_t, x.view(to_matrix(x))], [d_weight])
            tape.record_api("Tensor.sum", [flat], [d_bias], dim=make_scalar(0))
            stage.accumulate_gradients(name, weight=(weight, d_weight), bias=(bias, d_bias))
            return dx

        return close_module(stage, name, x, (y, backward), weight=weight, bias=bias)

    return run


def inject_faults(stage: Stage, path: str, values: Array) -> Array:
    for kind, faulty_value in [("nan", np.nan), ("bit_flip", 64.0)]:
        if stage.has_fault(kind, path):
            values, faulty_values = stage.copy_for_fault(values)
            faulty_values[0].flat[1] = faulty_value
    return values


def make_activation(stage: Stage) -> Layer:
    def run(x: Tensor) -> Result:
        y = Tensor(np.tanh(x.values))
        call = stage.tape.record_api("Torch.tanh", [x], [y])

        def backward(dy: Tensor) -> Tensor:
            dx = Tensor(dy.values * (1 - np.square(y.values)))
            stage.tape.record_api_backward(call, [dy], [dx])
            return dx

        return y, backward

    return run


def batched_matmul(stage: Stage, a: Tensor, b: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    y = Tensor(a.values @ b.values)
    call = stage.tape.record_api("Torch.bmm", [a, b], [y])

    def backward(dy: Tensor) -> tuple[Tensor, Tensor]:
        da, db = Tensor(dy.values @ transpose(b.values)), Tensor(transpose(a.values) @ dy.values)
        stage.tape.record_api_backward(call, [dy], [da, db])
        return da, db

    return y, backward


def softmax(values: Array, axes: tuple[int, ...]) -> Array:
    weights: Array = np.exp(values - values.max(axis=axes, keepdims=True))
    weights /= weights.sum(axis=axes, keepdims=True)
    return weights


def make_scaled_softmax(stage: Stage) -> Layer:
    def run(x: Tensor) -> Result:
        factor = HEAD_SIZE**-0.5
        scaled = Tensor(x.values * np.float32(factor))
        scaling = stage.tape.record_api("Tensor.__mul__", [x, make_scalar(factor)], [scaled])
        y = Tensor(softmax(scaled.values, (-1,)))
        call = stage.tape.record_api("Functional.softmax", [scaled, make_scalar(-1)], [y])

        def backward(dy: Tensor) -> Tensor:
            d_scaled = Tensor(y.values * (dy.values - (dy.values * y.values).sum(axis=-1, keepdims=True)))
            stage.tape.record_api_backward(call, [dy], [d_scaled])
            dx = Tensor(d_scaled.values * np.float32(factor))
            stage.tape.record_api_backward(scaling, [d_scaled], [dx, None])
            return dx

        return y, backward

    return run


def split_heads(values: Array, width: int) -> Array:
    """From (sequence, batch, heads * width) to (batch * heads, sequence, width)."""
    return values.reshape(*values.shape[:2], SEQUENCE, -1, width).swapaxes(2, 3)


def merge_heads(values: Array) -> Array:
    return to_sequence(values.swapaxes(2, 3))


def make_attention(stage: Stage, path: str) -> Layer:
    def run(x: Tensor) -> Result:
        query, key, value = np.split(split_heads(x.values, 3 * HEAD_SIZE), 3, axis=-1)
        scores, scores_backward = batched_matmul(stage, Tensor(query), Tensor(transpose(key)))
        normalize = make_module(
            stage, f"{path}.scale_mask_softmax", "FusedScaleMaskSoftmax", make_scaled_softmax(stage)
        )
        weights, weights_backward = normalize(scores)
        context, context_backward = batched_matmul(stage, weights, Tensor(value))

        def backward(dy: Tensor) -> Tensor:
            d_weights, d_value = context_backward(dy.view(split_heads(dy.values, HEAD_SIZE)))
            d_query, d_key = scores_backward(weights_backward(d_weights))
            return Tensor(
                merge_heads(np.concatenate([d_query.values, transpose(d_key.values), d_value.values], axis=-1))
            )

        return context.view(merge_heads(context.values)), backward

    return make_module(stage, path, "DotProductAttention", run)


def make_residual(stage: Stage, *layers: Layer) -> Layer:
    def run(x: Tensor) -> Result:
        branch, branch_backward = run_layers(layers, x)
        stage.tape.record_api("Functional.dropout", [branch], [branch], p=make_scalar(0.0), training=make_scalar(True))
        y = Tensor(x.values + branch.values)
        call = stage.tape.record_api("Tensor.__add__", [x, branch], [y])

        def backward(dy: Tensor) -> Tensor:
            stage.tape.record_api_backward(call, [dy], [dy, dy])
            return Tensor(dy.values + branch_backward(dy).values)

        return y, backward

    return run


def make_transformer_layer(stage: Stage, path: str) -> Layer:
    hidden = stage.settings.hidden
    self_attention = make_module(
        stage,
        f"{path}.self_attention",
        "SelfAttention",
        make_linear(stage, f"{path}.self_attention.linear_qkv", hidden, 3 * hidden),
        make_attention(stage, f"{path}.self_attention.core_attention"),
        make_linear(stage, f"{path}.self_attention.linear_proj", hidden, hidden, is_row_parallel=True),
    )
    mlp = make_module(
        stage,
        f"{path}.mlp",
        "MLP",
        make_linear(stage, f"{path}.mlp.linear_fc1", hidden, 4 * hidden),
        make_activation(stage),
        make_linear(stage, f"{path}.mlp.linear_fc2", 4 * hidden, hidden, is_row_parallel=True),
    )
    return make_module(
        stage,
        path,
        "TransformerLayer",
        make_residual(stage, make_layer_norm(stage, f"{path}.input_layernorm"), self_attention),
        make_module(stage, f"{path}.cross_attention", "IdentityOp"),
        make_residual(stage, make_layer_norm(stage, f"{path}.pre_mlp_layernorm"), mlp),
    )
