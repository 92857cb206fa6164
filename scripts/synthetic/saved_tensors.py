"""Dumps with saved tensors, and single arrays, for timing the element-wise comparison."""

import pickle
import struct
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np

from .records import Array, Tensor, make_forward_entry
from .tape import Tape

SHAPE = (256, 2, 2048)
STORAGES = {"float32": ("FloatStorage", 4), "bfloat16": ("BFloat16Storage", 2)}  # storage class and bytes per element
ALIGNMENT, LOCAL_HEADER_BYTES = 64, 30


def pickle_value(value: object) -> bytes:
    """Returns the opcodes that build `value`, without the PROTO and STOP opcodes."""
    return pickle.dumps(value, protocol=2)[2:-1]


def pickle_tensor(storage: str, shape: tuple[int, ...]) -> bytes:
    def pickle_global(module: str, name: str) -> bytes:
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()

    def pickle_tuple(*items: bytes) -> bytes:
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    count, *strides = (int(np.prod(shape[axis:])) for axis in range(len(shape) + 1))
    data = (
        pickle_tuple(pickle_value("storage"), pickle_global("torch", storage), *map(pickle_value, ["0", "cpu", count]))
        + pickle.BINPERSID
    )
    hooks = pickle_global("collections", "OrderedDict") + pickle_tuple() + pickle.REDUCE
    arguments = pickle_tuple(data, *map(pickle_value, [0, shape, tuple(strides), False]), hooks)
    return (
        pickle.PROTO
        + b"\2"
        + pickle_global("torch._utils", "_rebuild_tensor_v2")
        + arguments
        + pickle.REDUCE
        + pickle.STOP
    )


def save_pt(path: Path, values: Array, dtype: str) -> None:
    """Writes the format of torch.save. `values` are fp32, and already rounded to `dtype`."""
    elements = values if dtype == "float32" else (values.view(np.uint32) >> 16).astype(np.uint16)
    members = {
        "data.pkl": pickle_tensor(STORAGES[dtype][0], values.shape),
        "byteorder": b"little",
        "data/0": elements.tobytes(),
        "version": b"3\n",
    }
    # torch.save always ends with the ZIP64 records, for which a reader otherwise searches the last 64 KB.
    with mock.patch("zipfile.ZIP_FILECOUNT_LIMIT", 0), path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            member = zipfile.ZipInfo(f"archive/{name}")
            padding = -(file.tell() + LOCAL_HEADER_BYTES + len(member.filename) + 4) % ALIGNMENT
            member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            archive.writestr(member, content)


def round_to_dtype(values: Array, dtype: str) -> Array:
    if dtype == "float32":
        return values
    nearest: Array = ((values.view(np.uint32) + np.uint32(0x8000)) & np.uint32(0xFFFF0000)).view(np.float32)
    return nearest


def add_round_off(values: Array, dtype: str, seed: int) -> Array:
    """Moves about half of the elements by one unit in the last place, so that no two files are equal."""
    bits = np.random.default_rng(seed).integers(2, size=values.shape, dtype=np.uint32)
    moved: Array = (values.view(np.uint32) ^ (bits << np.uint32(32 - 8 * STORAGES[dtype][1]))).view(np.float32)
    return moved


def write_tensor_dump(root: Path, megabytes: float, dtype: str, tp: int, seed: int, noise: int) -> None:
    """A chain of element-wise modules, whose every tensor is split `tp` ways along its last dimension.

    There is no communication to infer the layout from, so rankdiff needs --tp.
    """
    modules = max(1, round(megabytes * 1e6 / (2 * np.prod(SHAPE) * STORAGES[dtype][1])))
    directories = [root / "step0" / f"rank{rank}" for rank in range(tp)]
    for directory in directories:
        (directory / "dump_tensor_data").mkdir(parents=True)

    def save_sharded(full_values: Array, name: str) -> Tensor:
        tensor = Tensor(
            np.stack(np.split(add_round_off(round_to_dtype(full_values, dtype), dtype, noise), tp, axis=-1))[None]
        )
        tensor.dtype, tensor.data_name = f"torch.{dtype}", name
        for directory, shard in zip(directories, tensor.values[0]):
            save_pt(directory / "dump_tensor_data" / name, shard, dtype)
        return tensor

    tape = Tape()
    x = np.random.default_rng(seed).standard_normal(SHAPE, dtype=np.float32)
    for index in range(modules):
        node = tape.enter_module(f"blocks.{index}.act", "Tanh").template % 0
        y = np.tanh(x)
        tape.exit_module(
            make_forward_entry([save_sharded(x, f"{node}.input.0.pt")], [save_sharded(y, f"{node}.output.0.pt")])
        )
        x = y
    tape.write(directories, micro_batches=1, later_stages=0, task="tensor")


def write_array(path: Path, elements: int, seed: int, noise: int) -> None:
    values = np.random.default_rng(seed).standard_normal(elements, dtype=np.float32)
    np.save(path, add_round_off(values, "float32", noise))
