#!/usr/bin/env python3
"""Writes mpi_tests/data/tensor_files.tar.xz with real NumPy and PyTorch.

The archive contains valid files, with the values that NumPy or PyTorch reads from them; invalid files that must be
rejected; and the reference cases under metrics/, which are copied from the previous archive.
"""

import argparse
import io
import json
import pickle
import sys
import tarfile
import types
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import numpy.typing as npt
import torch

from numpy_error_report import compute_error_report

ROOT = "tensor_files"
NUMPY_TYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
FLOAT8_TYPES = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]

Array = npt.NDArray[Any]


def make_sample(code: str) -> Array:
    """Returns 24 values of the NumPy type `code`, including its extreme values."""
    dtype = np.dtype(code)
    random = np.random.default_rng(1)
    values: Array
    if dtype.kind in "iu":
        values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 24, dtype=dtype)
        values[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind == "b":
        values = random.random(24) < 0.5
    else:
        values = (random.normal(size=24) + (1j * random.normal(size=24) if dtype.kind == "c" else 0)).astype(dtype)
        values[:5] = np.nan, np.inf, -np.inf, np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal
    return values.reshape(2, 3, 4)


def serialize_npy(array: Array, version: tuple[int, int] | None = None) -> bytes:
    file = io.BytesIO()
    write_array: Callable[..., None] = np.lib.format.write_array
    write_array(file, array, version)
    return file.getvalue()


def serialize_pt(value: object, **options: Any) -> bytes:
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def rewrite_zip(saved: bytes, changes: dict[str, bytes], compression: int = zipfile.ZIP_STORED) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(saved)) as source, zipfile.ZipFile(file, "w", compression) as copy:
        for name in source.namelist():
            copy.writestr(zipfile.ZipInfo(name), changes.get(name.partition("/")[2], source.read(name)), compression)
    return file.getvalue()


def serialize_npu_tensor(tensor: torch.Tensor) -> bytes:
    """Pickles a tensor under torch_npu's names, with stubs for that package."""
    names = ["torch_npu", "torch_npu.utils", "torch_npu.utils.storage", "torch_npu.npu", "torch_npu.npu._format"]
    modules = {name: types.ModuleType(name) for name in names}

    def make_stub(module: str, name: str) -> type:
        stub = type(name, (), {"__module__": module})
        setattr(modules[module], name, stub)
        return stub

    class Call:
        def __init__(self, function: type, *arguments: object) -> None:
            self.reduced = function, arguments

        def __reduce__(self) -> tuple[type, tuple[object, ...]]:
            return self.reduced

    arguments = tensor.__reduce_ex__(2)[1]
    marker = Call(make_stub("torch_npu.npu._format", "Format"), 2)
    with mock.patch.dict(sys.modules, modules):
        return serialize_pt(Call(make_stub("torch_npu.utils.storage", "_rebuild_npu_tensor"), *arguments, marker))


def generate_numpy_files() -> Iterator[tuple[str, bytes, Array]]:
    plain = make_sample("f4")
    arrays = {"fortran": np.asfortranarray(plain), "scalar": np.array(2.5), "empty": np.zeros((3, 0), "f4")}
    for code in NUMPY_TYPES:
        arrays[np.dtype(code).name] = array = make_sample(code)
        arrays[f"{array.dtype.name}_big_endian"] = array.astype(array.dtype.newbyteorder(">"))
    for name, array in arrays.items():
        yield f"{name}.npy", serialize_npy(array), array
    for version in (2, 3):
        yield f"version_{version}.npy", serialize_npy(plain, (version, 0)), plain


def generate_torch_files() -> Iterator[tuple[str, bytes, torch.Tensor]]:
    plain = torch.from_numpy(make_sample("f4"))
    with_attributes, parameter_with_attributes = plain.clone(), torch.nn.Parameter(plain)
    for tensor in (with_attributes, parameter_with_attributes):
        tensor.__dict__.update(partition_dim=-1, tensor_model_parallel=True, scale=0.5, groups=[1, 2])
    tensors = {
        "bfloat16": plain.bfloat16(),
        "transposed": plain.permute(2, 0, 1),
        "sliced": plain[1:, ::2, 1:],
        "sliced_float16": plain.half()[:, 1:, ::3],
        "sliced_complex": torch.from_numpy(make_sample("c8"))[1, :, ::2],
        "broadcast": plain[1, :, :1].expand(2, 3, 5),
        "scalar": plain[1, 2, 3],
        "empty": torch.zeros(0, 7),
        "parameter": torch.nn.Parameter(plain),
        "with_attributes": with_attributes,
        "parameter_with_attributes": parameter_with_attributes,
    }
    tensors |= {np.dtype(code).name: torch.from_numpy(make_sample(code)) for code in NUMPY_TYPES}
    tensors |= {name: torch.arange(256).byte().view(getattr(torch, name)) for name in FLOAT8_TYPES}
    tensors["sliced_float8"] = tensors["float8_e4m3fn"].view(16, 16)[3:9, 2::5]
    for name, tensor in tensors.items():
        yield f"{name}.pt", serialize_pt(tensor), tensor
    yield "protocol_5.pt", serialize_pt(plain, pickle_protocol=5), plain
    yield "npu.pt", serialize_npu_tensor(plain), plain
    big_endian = rewrite_zip(
        serialize_pt(plain), {"byteorder": b"big", "data/0": make_sample("f4").byteswap().tobytes()}
    )
    yield "big_endian.pt", big_endian, torch.load(io.BytesIO(big_endian))
    # Stores every size and offset in a ZIP64 field, as in a file larger than 4 GiB.
    with mock.patch("zipfile.ZIP64_LIMIT", 1):
        zip64 = rewrite_zip(serialize_pt(plain), {})
    yield "zip64.pt", zip64, plain


def make_invalid_files() -> dict[str, bytes]:
    plain = torch.ones(2, 3)
    return {
        "strings.npy": serialize_npy(np.array(["a", "b"])),
        "objects.npy": serialize_npy(np.array([None])),
        "records.npy": serialize_npy(np.zeros(2, [("a", "f4")])),
        "state_dict.pt": serialize_pt({"weight": plain}),
        "module.pt": serialize_pt(torch.nn.ReLU()),
        "sparse.pt": serialize_pt(plain.to_sparse()),
        "conjugated.pt": serialize_pt(torch.tensor([1j]).conj()),
        "legacy.pt": serialize_pt(plain, _use_new_zipfile_serialization=False),
        "compressed.pt": rewrite_zip(serialize_pt(plain), {}, zipfile.ZIP_DEFLATED),
        "short_storage.pt": rewrite_zip(serialize_pt(plain), {"data/0": bytes(20)}),
        "calls_print.pt": rewrite_zip(serialize_pt(plain), {"data.pkl": pickle.dumps(print, 2)}),
        "endless_broadcast.pt": serialize_pt(torch.ones(1).expand(1 << 20, 1 << 20)),
    }


def describe_array(value: Array | torch.Tensor) -> dict[str, object]:
    dtype = str(value.dtype).removeprefix("torch.") if isinstance(value, torch.Tensor) else value.dtype.name
    is_complex = dtype.startswith("complex")
    if isinstance(value, torch.Tensor):
        value = value.detach().to(torch.complex128 if is_complex else torch.float64).numpy()
    numbers = value.astype(np.complex128 if is_complex else np.float64).flatten().view(np.float64)
    return {"dtype": dtype, "shape": value.shape, "values": [float(x).hex() for x in numbers]}


def make_report_files() -> dict[str, bytes]:
    random = np.random.default_rng(2)
    golden = np.maximum(random.normal(size=(37, 131)), -0.2).astype("f4") * (random.random((37, 131)) < 0.9)
    target = (golden + random.normal(size=golden.shape) * 10 ** random.uniform(-9, -2, golden.shape)).astype("f4")
    report = compute_error_report(target.astype("f8"), golden.astype("f8"), rtol=1e-5, atol=1e-6)
    return {
        "target.pt": serialize_pt(torch.from_numpy(target)),
        "golden.npy": serialize_npy(golden),
        "numpy_report.json": json.dumps(report).encode(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--metrics", type=Path, help="a directory of reference cases that replace the archive's")
    arguments = parser.parse_args()

    readable: list[tuple[str, bytes, Array | torch.Tensor]] = [*generate_numpy_files(), *generate_torch_files()]
    files = {f"readable/{name}": content for name, content, _ in readable}
    files["readable.json"] = json.dumps({name: describe_array(value) for name, _, value in readable}).encode()
    files |= {f"refused/{name}": content for name, content in make_invalid_files().items()}
    files |= {f"report/{name}": content for name, content in make_report_files().items()}
    if arguments.metrics:
        files |= {f"metrics/{path.name}": path.read_bytes() for path in arguments.metrics.iterdir()}
    else:
        with tarfile.open(arguments.archive) as previous_archive:
            for member in previous_archive:
                if member.name.startswith(f"{ROOT}/metrics/") and (file := previous_archive.extractfile(member)):
                    files[member.name.removeprefix(f"{ROOT}/")] = file.read()

    with tarfile.open(arguments.archive, "w:xz") as archive:
        for name, content in sorted(files.items()):
            member = tarfile.TarInfo(f"{ROOT}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    main()
