"""Statistics, sketches and elements of every kind of tensor and result."""

import dataclasses
import math
import random
from collections import namedtuple
from types import SimpleNamespace

import numpy
import pytest
import torch

from models import Lambda
from rankdiff_record import Recorder, compat, reference_kernel, sketch
from traces import ELEMENTS, NOT_MEASURED, SKETCHES_AND_NORMS, Trace, assert_data, assert_statistics, assert_tensor


@pytest.fixture
def record_result(tmp_path):
    def record(result):
        model = Lambda(lambda: result)
        with Recorder(tmp_path, model, overwrite=True).step():
            model()
        return Trace(tmp_path).get_call("forward")

    return record


@pytest.mark.parametrize("seed", range(40))
def test_random_tensors_match_numpy(record_result, monkeypatch, seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    if seed % 3:
        monkeypatch.setattr(sketch, "find_plan", lambda *_: None)
    monkeypatch.setattr(reference_kernel, "is_host", lambda _: seed % 2)
    monkeypatch.setattr(reference_kernel, "HOST_CHUNK_SIZE", generator.choice([50, 1000, 1 << 18]))
    shape = [generator.choice([1, 2, 3, 8, 9, 17, 40]) for _ in range(generator.randrange(5))]
    tensor = torch.randn(shape, dtype=torch.float64) * 10 ** generator.uniform(-2, 2) + generator.choice([0, 3])
    tensor = tensor.to(generator.choice([torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int32]))
    tensor = tensor.permute(generator.sample(range(len(shape)), len(shape)))
    if tensor.is_floating_point() and generator.random() < 0.4:
        tensor = tensor.masked_fill(torch.rand(tensor.shape) < 0.2, -math.inf)
    value = record_result(tensor)["output.0"]
    assert f"torch.{value.dtype}" == str(tensor.dtype)
    assert_tensor(value, tensor)


@pytest.mark.parametrize(
    ("shape", "dtype", "encoding", "row_dimensions"),
    [
        ((), torch.float32, ELEMENTS, 0),
        ((100_000,), torch.float32, ELEMENTS, 0),
        ((100, 8), torch.float32, ELEMENTS, 1),
        ((8, 100), torch.float32, ELEMENTS, 1),
        ((9, 9), torch.float32, SKETCHES_AND_NORMS, 1),
        ((2, 3, 4, 5), torch.float32, SKETCHES_AND_NORMS, 2),
        ((2, 20, 20), torch.int64, ELEMENTS, 2),
        ((20, 20), torch.bool, ELEMENTS, 1),
        ((2, 1, 20, 20), torch.bool, SKETCHES_AND_NORMS, 2),
        ((2, 2, 40_000), torch.float32, SKETCHES_AND_NORMS, 2),
    ],
)
def test_shape_and_dtype_select_the_encoding(record_result, shape, dtype, encoding, row_dimensions):
    tensor = torch.randint(2, shape).to(dtype) if dtype == torch.bool else (9 * torch.randn(shape)).to(dtype)
    value = record_result(tensor)["output.0"]
    assert (value.encoding, value.row_dimensions) == (encoding, row_dimensions)
    assert_tensor(value, tensor)


LONG_ROW_BIAS = pytest.mark.xfail(reason="the CPU's vector_norm is up to 1e-5 low on long rows", strict=False)


@pytest.mark.parametrize("shape", [(4096, 2048), pytest.param((1, 1, 1 << 22), marks=LONG_ROW_BIAS)])
def test_statistics_of_large_tensors_are_accurate(record_result, shape):
    tensor = (1 + 0.02 * torch.randn(shape)).bfloat16()
    assert_statistics(record_result(tensor)["output.0"], tensor, 1e-6)


def test_a_long_vector_is_folded_into_rows(record_result):
    tensor = torch.randn((1 << 20) + 3)
    assert_tensor(record_result(tensor)["output.0"], torch.cat([tensor, torch.zeros(253)]).view(-1, 256))


def test_autocast_and_reduced_matmul_precision_do_not_reach_the_sketches(tmp_path):
    tensor, model = torch.randn(40, 300), torch.nn.Identity()
    torch.set_float32_matmul_precision("medium")
    try:
        with Recorder(tmp_path, model).step(), torch.autocast("cpu", torch.bfloat16):
            model(tensor)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert Trace(tmp_path).header["matmul"] == "tf32"
    assert_tensor(Trace(tmp_path).get_call("forward")["output.0"], tensor)


@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_non_finite_element_shows_in_its_row_alone(record_result, fault):
    tensor = torch.randn(12, 20)
    tensor[5, 3], tensor[7, 1] = fault, -math.inf
    value = record_result(tensor)["output.0"]
    assert (str(value.max), value.masked_count) == (str(fault), 1)
    assert numpy.isfinite(numpy.frombuffer(value.data, "<f4", 12, 12 * 32)).tolist() == [row != 5 for row in range(12)]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unusual_tensors_are_measured_as_dense_real_ones(record_result):
    dense, spectrum = torch.randn(12, 20).relu(), torch.randn(12, 10, dtype=torch.complex64)
    quantized, fp8 = torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8), dense.to(torch.float8_e4m3fn)
    cases = [
        (dense.to_sparse(), dense, "float32"),
        (dense.to_sparse_csr(), dense, "float32"),
        (spectrum.conj(), torch.stack([spectrum.real, -spectrum.imag], -1).flatten(1), "float32"),
        (quantized, quantized.dequantize(), "float32"),
        (fp8, fp8.float(), "float8_e4m3fn"),
        (fp8[0], fp8[0].float(), "float8_e4m3fn"),
        (torch.nested.nested_tensor([dense[:5], dense[5:]], layout=torch.jagged), dense, "float32"),
        (dense.numpy(), dense, "float32"),
    ]
    call = record_result(tuple(case[0] for case in cases))
    for index, (_, expected, dtype) in enumerate(cases):
        assert_tensor(call[f"output.{index}"], expected)
        assert call[f"output.{index}"].dtype == dtype


class OpaqueTensor(torch.Tensor):
    """A wrapper subclass that implements few operators, as a quantization library's weights do."""

    def __new__(cls, inner):
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls(args[0].inner)
        raise NotImplementedError(function)


class QuantizedTensor(OpaqueTensor):
    def dequantize(self):
        return 2 * self.inner


def test_a_wrapper_subclass_is_dequantized_or_gives_a_reason(tmp_path):
    inner, model = torch.randn(12, 20), Lambda(lambda: None)
    model.known = torch.nn.Parameter(QuantizedTensor(inner), requires_grad=False)
    model.unknown = torch.nn.Parameter(OpaqueTensor(inner), requires_grad=False)
    with Recorder(tmp_path, model).step():
        model()
    call = Trace(tmp_path).get_call("forward")
    assert_tensor(call["parameters.known"], 2 * inner)
    assert call["parameters.unknown"].kind == NOT_MEASURED and "OpaqueTensor" in call["parameters.unknown"].text


def test_tensors_without_data_give_a_reason(record_result):
    freed = torch.randn(12, 20)
    freed.untyped_storage().resize_(0)
    call = record_result((freed, torch.empty(3, device="meta"), torch.empty(0, 20)))
    assert [call[f"output.{index}"].kind for index in range(3)] == [NOT_MEASURED, NOT_MEASURED, 0]
    assert call["output.2"].shape == [0, 20]


def test_containers_are_flattened_to_paths(record_result):
    tensor = torch.randn(3)
    cache = SimpleNamespace(layers=[SimpleNamespace(keys=tensor, length=3)])
    cache.owner = cache
    result = {
        "dataclass": dataclasses.make_dataclass("Output", ["logits", "absent"])(tensor, None),
        "pair": namedtuple("Pair", "first second")(tensor, 2.5),
        "distribution": torch.distributions.Normal(tensor, 1.0),
        "cache": cache,
        "opaque": object(),
        "text": "mean",
    }
    call = record_result(result)
    paths = "dataclass.logits pair.0 pair.1 distribution.loc distribution.scale cache.layers.0.keys text".split()
    assert call.list_slots("output") == [f"0.{path}" for path in paths]
    assert (call["output.0.pair.1"].kind, call["output.0.pair.1"].max, call["output.0.text"].text) == (2, 2.5, "mean")


def test_long_lists_are_kept_whole(record_result):
    numbers, tensors = [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]], list(torch.randn(300, 4))
    call = record_result((numbers, tensors, [1, 2], [list(range(9)), [7]]))
    assert_data(call["output.0"], numbers)
    assert_data(call["output.1.299"], tensors[299])
    assert (call["output.2.1"].max, call["output.3.0"].shape, call["output.3.1.0"].max) == (2, [9], 7)


def test_equal_contents_share_a_value(record_result):
    tensor = torch.randn(2, 12, 20)
    call = record_result((tensor, tensor.transpose(1, 2).contiguous().transpose(1, 2), tensor.view(24, 20), -tensor))
    assert [call[f"output.{index}"] is call["output.0"] for index in range(4)] == [True, True, False, False]
    assert call["output.2"].offset == call["output.0"].offset


def test_the_mps_device_is_synchronized_without_an_argument(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.mps, "synchronize", lambda: calls.append("mps"))
    compat.synchronize_device(torch.device("mps"))
    assert calls == ["mps"]
