"""A NumPy port against its PyTorch original."""

import math
import subprocess
import sys

import numpy
import pytest
import torch
from torch import nn

from rankdiff_record import ArrayRecorder
from traces import NOT_MEASURED, Trace, assert_tensor
from training import run_inference
from verdicts import assert_diverged, assert_same

TOKENS = numpy.random.default_rng(0).integers(50, size=(4, 12))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.activation, self.down = nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.activation(self.up(x)))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 32)
        self.layers = nn.Sequential(Block(), Block())
        self.head = nn.Linear(32, 32)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens)))


def compute_gelu(x):
    return x * (1 + numpy.vectorize(math.erf, otypes=["f4"])(x / math.sqrt(2))) / 2


def compute_tanh_gelu(x):
    return x * (1 + numpy.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def record_port(directory, model, is_transposed, last_activation=compute_gelu):
    """With `is_transposed`, the weights have Flax's names and layout."""
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    recorder = ArrayRecorder(directory)

    def record_call(path, x, y, **parameters):
        recorder.record_call(path, inputs=[x], outputs=[y], parameters=parameters)
        return y

    def apply_linear(path, x):
        weight, bias = weights[f"{path}.weight"], weights[f"{path}.bias"]
        parameters = {"kernel": weight.T} if is_transposed else {"weight": weight}
        return record_call(path, x, x @ weight.T + bias, **parameters, bias=bias)

    with recorder.step():
        table = weights["embedding.weight"]
        x = record_call("embedding", TOKENS, table[TOKENS], **{"embedding" if is_transposed else "weight": table})
        for path, activation in (("layers.0", compute_gelu), ("layers.1", last_activation)):
            hidden = apply_linear(f"{path}.up", x)
            hidden = record_call(f"{path}.activation", hidden, activation(hidden))
            x = record_call(path, x, x + apply_linear(f"{path}.down", hidden))
        record_call("", TOKENS, apply_linear("head", x))
    return directory


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_port_matches_until_its_gelu_is_wrong(record, tmp_path, is_transposed):
    model = Network()
    golden = record(model, run_inference, inputs=torch.from_numpy(TOKENS))
    assert_same(record_port(tmp_path / "healthy", model, is_transposed), golden)
    faulty = record_port(tmp_path / "faulty", model, is_transposed, compute_tanh_gelu)
    assert_diverged(faulty, golden, module="layers.1.activation", direction="forward")


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), "f8"), ((40,), ">f4"), ((3, 5, 4), "f2"), ((2, 3, 4, 9), "f4"), ((2, 2, 70000), "f4"), ((900, 100), "f8")],
)
def test_values_follow_the_trace_format(tmp_path, shape, dtype):
    array = numpy.asarray(numpy.random.default_rng(0).normal(size=shape), dtype, order="F")
    if shape:
        array.flat[1] = -math.inf
    expected = array.copy()
    recorder = ArrayRecorder(tmp_path)
    with recorder.step():
        recorder.record_call("layer", inputs={"batch": [array, None, 2.5]}, outputs=[numpy.array(["text"])])
        assert numpy.array_equal(array, expected)
        array[...] = 0
    call = Trace(tmp_path).get_call("forward", "layer")
    assert list(call.slots) == ["input.batch.0", "input.batch.2", "output.0"]
    assert_tensor(call["input.batch.0"], expected)
    assert (call["input.batch.2"].max, call["output.0"].kind) == (2.5, NOT_MEASURED)


def test_calls_nest_by_path_and_an_exception_is_recorded(tmp_path):
    recorder = ArrayRecorder(tmp_path)
    with pytest.raises(RuntimeError, match="inside `with recorder.step"):
        recorder.record_call("a")
    with pytest.raises(TypeError, match="outputs must be a list"), recorder.step(3):
        for path in ("a.b", "a.c.d", "a", "a.b", "a", "ab", ""):
            recorder.record_call(path)
        recorder.record_call("a", outputs=numpy.ones(3))
    trace = Trace(tmp_path, step=3)
    assert trace.header["status"] == "raised"
    calls = [(call.path, call.parent and call.parent.index) for call in trace.calls]
    assert calls == [("", None), ("a", 0), ("a.b", 1), ("a.c.d", 1), ("a", 0), ("a.b", 4), ("ab", 0)]


def test_recording_and_comparing_do_not_import_torch(tmp_path, python_environment):
    script = """
import sys, numpy, rankdiff
from rankdiff_record import ArrayRecorder
for run in ("first", "second"):
    recorder = ArrayRecorder(run)
    with recorder.step():
        recorder.record_call("", inputs=[numpy.eye(20)], outputs=[numpy.tri(20)])
print(rankdiff.compare("first", "second")["verdict"], "torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=python_environment, text=True)
    assert output == "same False\n"
