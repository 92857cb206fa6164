"""Checks each kernel against NumPy. Without a GPU, TRITON_INTERPRET=1 runs the Triton kernel on the CPU."""

import contextlib
import math
import os
from functools import partial

import numpy
import pytest
import torch

from rankdiff_record import Recorder, cpu_kernel, encoding, kernels, sketch, values
from rankdiff_record.archive import DataSection
from rankdiff_record.reference_kernel import SUMMARY_WIDTH, compute_rotations, split_summary, write_reference_summary
from traces import SKETCHES, SKETCHES_AND_NORMS, Trace, assert_tensor, compute_sketches

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1" and kernels.has_triton()
HAS_GPU = torch.cuda.is_available() and kernels.has_triton() and not IS_INTERPRETED
FLOAT_DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
requires_library = pytest.mark.skipif(cpu_kernel.find_library() is None, reason="the CPU kernel is not built")
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="requires a GPU and Triton")
requires_interpreter = pytest.mark.skipif(not IS_INTERPRETED, reason="requires Triton and TRITON_INTERPRET=1")
on_each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=requires_library), pytest.param("cuda", marks=requires_gpu)]
)


def move_view(tensor, device):
    """Keeps the strides and the offset."""
    storage = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0).to(device)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def interpret_triton_kernel(rows, column_count, summary):
    from rankdiff_record import triton_kernel

    vector_length, tile_width = triton_kernel.choose_tiling(rows.dtype, summary.dtype, column_count)
    kernel = triton_kernel.TritonKernel(rows.device, rows.dtype, summary.dtype, vector_length, tile_width)
    plan = kernels.Plan(kernel, vector_length * rows.element_size())
    kernels.launch_kernel(plan, rows, column_count, summary.data_ptr(), 0)


@pytest.fixture(
    params=[
        "reference",
        pytest.param("cpu", marks=requires_library),
        pytest.param("cuda", marks=requires_gpu),
        pytest.param("interpreter", marks=requires_interpreter),
    ]
)
def summarize(request):
    def summarize_rows(rows, dtype=torch.float32):
        device = "cuda" if request.param == "cuda" else "cpu"
        rows, size = move_view(rows, device), SUMMARY_WIDTH * len(rows)
        buffer = torch.full([size + 2], 12345.0, dtype=dtype, device=device)
        if request.param == "reference":
            write_reference_summary(rows, buffer[1:-1])
        else:
            write = interpret_triton_kernel if request.param == "interpreter" else kernels.write_row_summary
            write(rows, rows.shape[1], buffer[1:-1])
        assert buffer[0] == buffer[-1] == 12345
        return buffer[1:-1].cpu()

    return summarize_rows


@pytest.fixture
def reset_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "_failed_device_types", set())
    kernels.find_plan.cache_clear()
    kernels.load_variant.cache_clear()
    yield
    kernels.find_plan.cache_clear()


def assert_summary(summary, rows):
    tolerance = 1e-12 if summary.dtype == torch.float64 else 2e-6
    sketches, square_sums, sums, maxima, minima, counts = (part.numpy() for part in split_summary(summary))
    elements = rows.to(summary.dtype).double().numpy()
    numpy.testing.assert_array_equal([maxima, minima], [elements.max(1), elements.min(1)])
    numpy.testing.assert_array_equal(counts, (elements < -1e30).sum(1))
    elements = numpy.where(elements < -1e30, 0, elements)
    is_finite = numpy.isfinite(elements).all(1)
    numpy.testing.assert_array_equal(numpy.isfinite(square_sums), is_finite)
    elements = elements[is_finite]
    norms = numpy.linalg.norm(elements, axis=1)
    numpy.testing.assert_allclose(square_sums[is_finite], norms**2, 5 * tolerance)
    assert (abs(sums[is_finite] - elements.sum(1)) <= tolerance * abs(elements).sum(1)).all()
    assert (abs(sketches[is_finite] - compute_sketches(elements)) <= 5 * tolerance * norms[:, None]).all()


@pytest.mark.parametrize("column_count", [1, 9, 64, 513, 2048, 2056, 16384, 16385, 40000])
@pytest.mark.parametrize("summary_dtype", [torch.float32, torch.float64])
def test_rows_of_any_length_match_numpy(summarize, column_count, summary_dtype):
    # Padding must not enter the extrema of a row with one sign.
    rows = (torch.randn(3, column_count) + torch.tensor([[0], [9], [-9]])).bfloat16()
    assert_summary(summarize(rows, summary_dtype), rows)


@pytest.mark.parametrize(
    "dtype", [*FLOAT_DTYPES, torch.float8_e5m2, torch.int64, torch.int32, torch.int16, torch.int8, torch.bool]
)
def test_each_dtype_matches_numpy(summarize, dtype):
    rows = (
        (20 * torch.randn(3, 2064, dtype=torch.float64)).round(decimals=1 if dtype.is_floating_point else 0).to(dtype)
    )
    assert_summary(summarize(rows, torch.float64 if dtype == torch.float64 else torch.float32), rows)


@requires_library
def test_the_cpu_kernel_converts_every_float16():
    rows = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16)[:, None]
    summary = torch.empty(SUMMARY_WIDTH * len(rows))
    kernels.write_row_summary(rows, 1, summary)
    numpy.testing.assert_array_equal(split_summary(summary)[3], rows[:, 0].float())


@pytest.mark.parametrize("column_count", [21, 2048, 20000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_masks_and_non_finite_elements_affect_only_their_row(summarize, column_count, dtype):
    rows = torch.randn(7, column_count).to(dtype)
    rows[0, 3:], rows[1], rows[2, -1], rows[3, -1] = torch.finfo(dtype).min, -math.inf, math.nan, math.inf
    rows[4, :2], rows[5] = torch.tensor([math.nan, -math.inf]), math.nan
    assert_summary(summarize(rows), rows)


def test_a_masked_count_is_exact_beyond_the_integers_of_float32(summarize, request):
    if "interpreter" in request.node.name:
        pytest.skip("too slow in the interpreter")
    rows = torch.full((1, (1 << 24) + 1), -math.inf, dtype=torch.bfloat16)
    assert split_summary(summarize(rows))[-1].item() == rows.numel()


VIEWS = {
    "slice of columns": lambda base: base[:5, 1024:3072],
    "unaligned": lambda base: base[:5, 1:2049],
    "odd row stride": lambda base: base.view(-1)[: 5 * 2049].view(5, -1)[:, :2048],
    "every second column": lambda base: base[:5, ::2],
    "expanded rows": lambda base: base[:1, :2048].expand(5, -1),
    "expanded columns": lambda base: base[:5, :1].expand(-1, 2048),
    "transposed": lambda base: base.view(-1, 16).t(),
}


@pytest.mark.parametrize("name", VIEWS)
def test_strides_change_no_bit(summarize, name):
    rows = VIEWS[name](torch.randn(8, 4096).bfloat16())
    assert torch.equal(summarize(rows), summarize(rows.contiguous()))


@on_each_device
@pytest.mark.parametrize("column_count", [100, 2048, 40000])
def test_a_row_has_the_same_bits_in_any_batch_and_precision_mode(device, column_count, monkeypatch):
    rows = torch.randn(300, column_count, device=device)
    expected = split_summary(sketch.summarize_rows(rows, column_count).get_tensor())
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with torch.autocast(device, torch.bfloat16):
        actual = split_summary(sketch.summarize_rows(rows[7:9], column_count).get_tensor())
    assert all(torch.equal(part, whole[7:9]) for part, whole in zip(actual, expected))


@requires_library
def test_a_negated_view_is_measured_with_its_sign():
    rows = torch.randn(1, dtype=torch.complex64).conj().imag.view(1, 1)
    assert rows.is_neg()
    assert_summary(sketch.summarize_rows(rows, 1).get_tensor(), rows.resolve_neg())


@on_each_device
def test_summaries_share_buffers_that_only_they_keep_alive(device, monkeypatch):
    monkeypatch.setattr(sketch, "BUFFER_SIZE_BYTES", 4 * 4 * SUMMARY_WIDTH * 10)
    monkeypatch.setattr(sketch, "_allocator", sketch.SummaryAllocator())
    tensors = [torch.randn(row_count, 20) for row_count in (10, 3, 11, 10, 10, 10)]
    summaries = [sketch.summarize_rows(tensor.to(device), 20) for tensor in tensors]
    assert [summary.offset // SUMMARY_WIDTH for summary in summaries] == [0, 10, 0, 13, 23, 0]
    for tensor, summary in zip(tensors, summaries):
        assert_summary(summary.get_tensor().cpu(), tensor)
    del summaries, summary
    assert sketch.summarize_rows(tensors[0].to(device), 20).offset == 0


@pytest.mark.parametrize(
    ("column_count", "summary"),
    [
        (7, torch.empty(2 * SUMMARY_WIDTH)),
        (10, torch.empty(SUMMARY_WIDTH)),
        (10, torch.empty(2 * SUMMARY_WIDTH, dtype=torch.bfloat16)),
        (10, torch.empty(4 * SUMMARY_WIDTH)[::2]),
    ],
)
def test_a_summary_that_does_not_fit_is_rejected(column_count, summary):
    with pytest.raises(ValueError, match="column_count=7|summary must be"):
        kernels.write_row_summary(torch.randn(2, 10), column_count, summary)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_totals_join_tensors_and_their_chunks(device, dtype, monkeypatch):
    monkeypatch.setattr(sketch, "DEVICE_CHUNK_SIZE", 1000)
    tensors = [(1e4 * torch.randn(shape)).to(device, dtype) for shape in ((50, 70), (0,), (3,))]
    if dtype.is_floating_point:
        tensors[0][:, 0] = -math.inf
    value = values.measure_statistics(tensors[0], tensors[1:])
    statistics = encoding.ValueEncoder([value]).encode_value(value).statistics
    elements = torch.cat([tensor.flatten() for tensor in tensors]).double()
    finite = elements[elements.isfinite()]
    expected = [elements.max(), elements.min(), finite.sum(), finite.square().sum(), elements.isinf().sum()]
    assert list(statistics) == pytest.approx([each.item() for each in expected], 1e-5)


def record_weight(directory):
    model = torch.nn.Linear(20, 30)
    with Recorder(directory, model).step():
        model(torch.randn(10, 20)).sum().backward()
    assert_tensor(Trace(directory).get_call("forward")["parameters.weight"], model.weight)


def test_without_the_library_the_reference_runs_silently(tmp_path, monkeypatch, reset_kernels):
    monkeypatch.setattr(cpu_kernel, "find_library", lambda: None)
    record_weight(tmp_path)


@pytest.mark.parametrize("fault", [pytest.param("wrong result", marks=requires_library), "damaged library"])
def test_a_faulty_kernel_is_replaced_with_one_warning(tmp_path, monkeypatch, reset_kernels, fault):
    if fault == "wrong result":
        monkeypatch.setitem(cpu_kernel.ELEMENT_TYPES, torch.float32, cpu_kernel.ELEMENT_TYPES[torch.int32])
    else:
        (tmp_path / "empty.so").touch()
        monkeypatch.setattr(cpu_kernel, "find_library", lambda: tmp_path / "empty.so")
    with pytest.warns(UserWarning, match="slower PyTorch operators replace the cpu kernel") as caught:
        record_weight(tmp_path / "run")
    assert len(caught) == 1


@on_each_device
def test_the_first_use_leaves_the_random_state_unchanged(device, reset_kernels):
    rows, state = torch.ones(3, 20, device=device), torch.get_rng_state()
    sketch.summarize_rows(rows, 20)
    assert torch.equal(torch.get_rng_state(), state)


class RemoteTensor(torch.Tensor):
    is_cpu = False


def test_small_and_large_tensors_of_another_device_reach_the_host():
    tensors = [
        torch.randn(3, 2),
        torch.tensor(5),
        torch.randn(1 << 18),
        torch.empty(0),
        torch.randn(4),
        torch.arange(3),
    ]
    remote_tensors = [tensor.as_subclass(RemoteTensor) for tensor in tensors]
    arrays = encoding.copy_all_to_host(remote_tensors)
    for tensor, remote in zip(tensors, remote_tensors):
        assert not numpy.shares_memory(arrays[id(remote)], tensor.numpy())
        numpy.testing.assert_array_equal(arrays[id(remote)], tensor.flatten().numpy(), strict=True)


def test_data_that_differs_only_between_the_sampled_bytes_is_stored_twice():
    section, first = DataSection(), numpy.zeros(1 << 16, "u1")
    second = first.copy()
    second[1] = 1
    offsets = [section.add_data(data, b"") for data in (first[:3], first, second, first.copy(), second.copy())]
    assert offsets == [0, 8, 8 + first.size, 8, 8 + first.size]
    assert section.join_chunks().nonzero()[0].tolist() == [offsets[2] + 1]


@pytest.mark.skipif(not kernels.has_triton() or IS_INTERPRETED, reason="requires Triton's compiler")
@pytest.mark.parametrize(
    ("dtype", "summary_dtype", "column_count"),
    [
        (torch.bfloat16, torch.float32, 40000),
        (torch.float16, torch.float64, 40001),
        (torch.float8_e4m3fn, torch.float64, 2048),
        (torch.int64, torch.float32, 10),
        (torch.bool, torch.float32, 2048),
    ],
)
def test_the_triton_kernel_compiles_for_an_h100(monkeypatch, dtype, summary_dtype, column_count):
    import triton

    from rankdiff_record import triton_kernel

    def compile_function(function, constants):
        names, variable_count = function.arg_names, len(function.arg_names) - len(constants)
        signature = {each.name: "constexpr" if each.is_constexpr else each.annotation for each in function.params}
        source = triton.compiler.ASTSource(function, signature, dict(zip(names[variable_count:], constants)))
        target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
        assemblies.append(triton.compile(source, target, {"num_warps": 1}).asm["ptx"])

    assemblies = []
    monkeypatch.setattr(triton_kernel, "Launcher", compile_function)
    triton_kernel.TritonKernel(
        torch.device("cpu"), dtype, summary_dtype, *triton_kernel.choose_tiling(dtype, summary_dtype, column_count)
    )
    assert len(assemblies) == 2
    assert not any("atom." in assembly for assembly in assemblies)


@requires_gpu
@pytest.mark.parametrize("column_count", [2048, 40000])
def test_a_cuda_graph_replays_the_kernel(column_count):
    rows, summary = torch.randn(5, column_count, device="cuda"), torch.empty(5 * SUMMARY_WIDTH, device="cuda")
    write_summary, graph = partial(kernels.write_row_summary, rows, column_count, summary), torch.cuda.CUDAGraph()
    write_summary()
    with torch.cuda.graph(graph):
        write_summary()
    rows.normal_()
    graph.replay()
    assert_summary(summary.cpu(), rows.cpu())


@requires_gpu
@pytest.mark.parametrize("column_count", [4096, (1 << 31) + 4096])
def test_indices_exceed_32_bits(column_count):
    rows = torch.zeros((1 << 32) + 8192, dtype=torch.bfloat16, device="cuda").view(-1, column_count)
    rows[-1, -1] = 3
    sketches, square_sums, *_ = split_summary(sketch.summarize_rows(rows, column_count).get_tensor())
    assert square_sums[-1] == square_sums.sum() == 9
    expected = 3 * compute_rotations(torch.tensor([column_count - 1]))[:, 0]
    numpy.testing.assert_allclose(sketches[-1].cpu(), expected, atol=1e-5)


@requires_gpu
def test_measuring_does_not_wait_for_the_gpu():
    rows = torch.randn(5, 40000, device="cuda")
    sketch.summarize_rows(rows, 40000)
    torch.cuda.set_sync_debug_mode("error")
    try:
        sketch.summarize_rows(rows, 40000)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def train_llama(device, context):
    """Returns the loss and the weights after two steps in bfloat16."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 1024, "intermediate_size": 1160} if device == "cuda" else {"hidden_size": 64}
    options = {"vocab_size": 300, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 4} | sizes
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**options, attn_implementation="eager"))
    model, tokens = model.to(device, torch.bfloat16), torch.randperm(300, device=device)[:64].view(2, 32)
    optimizer, step = torch.optim.AdamW(model.parameters()), context(model)
    for _ in range(2):
        with step():
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return [loss, *model.parameters()]


@on_each_device
def test_a_llama_keeps_its_bits_and_has_the_trace_of_the_reference(tmp_path, monkeypatch, device):
    expected = train_llama(device, lambda _: contextlib.nullcontext)
    actual = train_llama(device, lambda model: Recorder(tmp_path / "kernel", model).step)
    assert all(torch.equal(*pair) for pair in zip(actual, expected))
    monkeypatch.setattr(sketch, "find_plan", lambda *_: None)
    train_llama(device, lambda model: Recorder(tmp_path / "reference", model).step)
    traces = [Trace(tmp_path / name, step=1) for name in ("kernel", "reference")]
    for call, reference_call in zip(*(trace.calls for trace in traces), strict=True):
        assert (call.kind, call.path, [*call.slots]) == (
            reference_call.kind,
            reference_call.path,
            [*reference_call.slots],
        )
        for name in call.slots:
            assert_same_value(call[name], reference_call[name])


def assert_same_value(value, expected):
    for key in "kind", "text", "dtype", "shape", "encoding", "max", "min", "masked_count":
        assert getattr(value, key) == getattr(expected, key)
    assert value.square_sum == pytest.approx(expected.square_sum, 1e-5)
    assert value.sum == pytest.approx(expected.sum, 1e-5, 1e-5 * math.sqrt(expected.square_sum))
    if value.encoding in (SKETCHES, SKETCHES_AND_NORMS):
        size = 32 * math.prod(value.shape[: value.row_dimensions])
        sketches, expected_sketches = (numpy.frombuffer(each.data[:size], "f4") for each in (value, expected))
        assert numpy.linalg.norm(sketches - expected_sketches) <= 1e-5 * numpy.linalg.norm(expected_sketches)
