"""Writes an engine's padded prefill and decode steps, and a trainer's shuffled rows: serving.py ROWS STEPS OUTPUT."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

LAYERS, HIDDEN, VOCABULARY, PROMPT = 8, 256, 256, 64


class Dump:
    """The dump of a stack of lookup tables, whose outputs depend only on each token and its position."""

    def __init__(self, root: Path) -> None:
        self.directory = root / "step0/rank0"
        (self.directory / "dump_tensor_data").mkdir(parents=True)
        random = np.random.default_rng(0)
        self.tables = [random.standard_normal((VOCABULARY, HIDDEN), np.float32) for _ in range(LAYERS)]
        self.data: dict[str, Any] = {}
        self.file_count = self.call_count = 0
        self.weights = [self.save_tensor(item) for item in self.tables]

    def save_tensor(self, array: Any) -> dict[str, Any]:
        self.file_count += 1
        np.save(self.directory / f"dump_tensor_data/{self.file_count}.npy", array)
        return {
            "type": "torch.Tensor",
            "dtype": f"torch.{array.dtype}",
            "shape": array.shape,
            "Max": array.max().item(),
            "Min": array.min().item(),
            "Mean": array.mean().item(),
            "Norm": np.linalg.norm(array).item(),
            "data_name": f"{self.file_count}.npy",
        }

    def record_forward(self, ids: Any, mask: Any) -> None:
        last, keywords = self.save_tensor(ids), {"attention_mask": self.save_tensor(mask)}
        positions = mask.cumsum(1)[:, -ids.shape[1] :]
        for layer, table in enumerate(self.tables):
            output = self.save_tensor(table[(ids + positions) % VOCABULARY])
            self.data[f"Module.layers.{layer}.Layer.forward.{self.call_count}"] = {
                "input_args": [last],
                "input_kwargs": keywords,
                "parameters": {"weight": self.weights[layer]},
                "output": [output],
            }
            last, keywords = output, {}
        self.call_count += 1

    def close(self) -> None:
        (self.directory / "dump.json").write_text(json.dumps({"task": "tensor", "level": "L0", "data": self.data}))
        (self.directory / "construct.json").write_text(json.dumps(dict.fromkeys(self.data)))


def write_pair(rows: int, decoded: int, root: Path) -> None:
    random = np.random.default_rng(1)
    mask = (np.arange(PROMPT + decoded) >= random.integers(PROMPT // 2, size=(rows, 1))).astype(np.int64)
    ids = random.integers(1, VOCABULARY, size=mask.shape) * mask
    engine, trainer = Dump(root / "engine"), Dump(root / "trainer")
    for start, end in (0, PROMPT), *((item, item + 1) for item in range(PROMPT, PROMPT + decoded)):
        engine.record_forward(ids[:, start:end].copy(), mask[:, :end].copy())
    for row in random.permutation(rows):
        trainer.record_forward(ids[row][mask[row] > 0][None], mask[row][mask[row] > 0][None])
    engine.close()
    trainer.close()


if __name__ == "__main__":
    write_pair(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
