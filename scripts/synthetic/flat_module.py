"""One module with very many API calls: the hardest case for aligning siblings."""

from collections import Counter
from itertools import chain
from pathlib import Path

import numpy as np

from .records import JsonTemplate, Tensor, format_frame, format_stack_file, make_column, make_forward_entry, write_rank

OPERATIONS: list[np.ufunc] = [np.absolute, np.cos, np.exp, np.negative, np.sin, np.tanh]
MODULE = '"Module.body.Unrolled.forward.0"'


def write_flat_module(root: Path, calls: int, missing: float, seed: int) -> None:
    """Runs with the same seed make the same calls, except for a random `missing` fraction, which shifts counters."""
    random = np.random.default_rng(seed)
    inputs = random.standard_normal((calls, 1, 2, 8), dtype=np.float32)
    kinds = random.integers(len(OPERATIONS), size=calls)
    module_entry = JsonTemplate().add_value(make_forward_entry([Tensor(inputs[:1])], [Tensor(inputs[-1:])]), 2)
    kept = np.sort(random.permutation(calls)[round(calls * missing) :])
    inputs, kinds = inputs[kept], kinds[kept]

    outputs = np.empty_like(inputs)
    names = np.empty((len(kept), 1), dtype=object)
    stacks: dict[tuple[str, ...], list[str]] = {(format_frame("/opt/train.py", 42, "main"),): [MODULE]}
    counts = Counter(kinds.tolist())
    for kind, operation in enumerate(OPERATIONS):
        call_names = [f'"Torch.{operation.__name__}.{number}.forward"' for number in range(counts[kind])]
        outputs[kinds == kind] = operation(inputs[kinds == kind])
        names[kinds == kind, 0] = call_names
        if call_names:
            stacks[(format_frame("/opt/model/Unrolled.py", 10 + kind), format_frame("/opt/train.py", 42, "main"))] = (
                call_names
            )

    entries, last = JsonTemplate(), JsonTemplate()
    entries.add_member(names, JsonTemplate().add_value(make_forward_entry([Tensor(inputs)], [Tensor(outputs)]), 2), 2)
    last.add_member(make_column([MODULE], (1, 1)), module_entry, 2)
    texts = map("".join, chain(entries.build_table(len(kept), 1)[:, 0].tolist(), last.build_table(1, 1)[0].tolist()))
    parents = chain([f",\n {MODULE}: null"], (f",\n {name}: {MODULE}" for name in names.flat))
    write_rank(root / "step0" / "rank0", texts, parents, format_stack_file(stacks))
