"""Times steps of a Llama, plain and under recorders that take turns, and prints the medians as JSON.

msprobe never removes its hooks, so run it in a process of its own. On the CPU the times are those of the process, on
one thread. On a GPU they are wall times, and include waiting for the device.
"""

import argparse
import json
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

HEAD_COUNT, VOCABULARY_PER_HIDDEN = 8, 8
DECODED_TOKEN_COUNT, WARM_UP_STEP_COUNT, SKIPPED_STEP_COUNT = 16, 2, 1000

StepContext = Callable[[], AbstractContextManager[object]]


class Norm(nn.Module):  # type: ignore[misc]
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden))

    def forward(self, x: Any) -> Any:
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


class Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(hidden, hidden, bias=False) for _ in range(4))
        self.head_count = max(HEAD_COUNT, hidden // 128)
        self.cache: list[Any] = []  # The keys and values of the prompt, which each decoded token attends to.

    def forward(self, x: Any) -> Any:
        q, k, v = (each(x).unflatten(-1, (self.head_count, -1)).transpose(1, 2) for each in (self.q, self.k, self.v))
        is_decoding = x.shape[1] == 1
        if is_decoding:
            k, v = (torch.cat(pair, 2) for pair in zip(self.cache, (k, v)))
        elif not self.training:
            self.cache = [k, v]
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=not is_decoding)
        return self.o(heads.transpose(1, 2).flatten(2))


class Mlp(nn.Module):  # type: ignore[misc]
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(hidden, 3 * hidden, bias=False) for _ in range(2))
        self.act, self.down = nn.SiLU(), nn.Linear(3 * hidden, hidden, bias=False)

    def forward(self, x: Any) -> Any:
        return self.down(self.act(self.gate(x)) * self.up(x))


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = Norm(hidden), Attention(hidden), Norm(hidden), Mlp(hidden)

    def forward(self, x: Any) -> Any:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def build_llama(hidden: int, layer_count: int) -> Any:
    model = nn.Sequential()
    model.embed = nn.Embedding(VOCABULARY_PER_HIDDEN * hidden, hidden)
    model.layers = nn.Sequential(*(Layer(hidden) for _ in range(layer_count)))
    model.norm, model.head = Norm(hidden), nn.Linear(hidden, VOCABULARY_PER_HIDDEN * hidden, bias=False)
    return model


def create_workload(name: str, model: Any, tokens: Any) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=tokens.is_cuda)

    def compute_gradients() -> None:
        model.zero_grad()
        functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()

    def train_model() -> None:
        compute_gradients()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    def decode_tokens() -> None:
        token = tokens[:, -1:]
        with torch.inference_mode():
            for _ in range(DECODED_TOKEN_COUNT):
                token = model(token).argmax(-1)

    if name == "decode":
        with torch.inference_mode():
            model.eval()(tokens[:, :-1])
    return {"backward": compute_gradients, "train": train_model, "decode": decode_tokens}[name]


def create_msprobe_context(task: str, output_directory: Path, model: Any) -> StepContext:
    from msprobe.pytorch import PrecisionDebugger

    config = output_directory.with_suffix(".json")
    options = {"scope": [], "list": [], "data_mode": ["all"]}
    config.write_text(json.dumps({"task": task, "dump_path": str(output_directory), "level": "L0", task: options}))
    debugger = PrecisionDebugger(config_path=str(config))

    @contextmanager
    def record_step() -> Iterator[None]:
        debugger.start(model=model)
        yield
        debugger.stop()
        debugger.step()

    return record_step


@contextmanager
def hash_with_debug_mode() -> Iterator[None]:
    """DebugMode keeps a hash of each operator's output in memory, and writes nothing."""
    from torch.utils._debug_mode import DebugMode

    with DebugMode(), DebugMode.log_tensor_hashes():
        yield


def create_step_context(recorder: str, output_directory: Path, model: Any) -> StepContext:
    if recorder == "rankdiff":
        from rankdiff_record import Recorder

        return Recorder(output_directory, model, overwrite=True).step
    if recorder.startswith("msprobe_"):
        return create_msprobe_context(recorder.removeprefix("msprobe_"), output_directory, model)
    return nullcontext if recorder == "plain" else hash_with_debug_mode


def measure_step(run_step: Callable[[], None], context: StepContext, is_cuda: bool) -> dict[str, float]:
    """`body_seconds` ends before the context does, and so excludes the conversion and the writing of a trace."""

    def read_clock() -> float:
        if is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() if is_cuda else time.process_time()

    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
    start = read_clock()
    with context():
        run_step()
        body_end = read_clock()
    seconds, peak_bytes = read_clock() - start, torch.cuda.max_memory_allocated() if is_cuda else 0
    return {"seconds": seconds, "body_seconds": body_end - start, "peak_bytes": peak_bytes}


def measure_skipped_step(output_directory: Path, model: Any) -> float:
    """Returns the seconds that a recorder adds to a step that it does not record."""
    from rankdiff_record import Recorder

    recorder, start = Recorder(output_directory, model, steps=(), overwrite=True), time.perf_counter()
    for _ in range(SKIPPED_STEP_COUNT):
        with recorder.step():
            pass
    return (time.perf_counter() - start) / SKIPPED_STEP_COUNT


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("output_directory", type=Path, help="keeps each recorder's first step")
    add("recorders", nargs="+", choices=["plain", "rankdiff", "debug_mode", "msprobe_statistics", "msprobe_tensor"])
    add("--workload", choices=["backward", "train", "decode"], default="train")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    for option, default in {"hidden": 512, "layers": 4, "batch": 2, "length": 256, "steps": 9}.items():
        add(f"--{option}", type=int, default=default)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    directory, is_cuda = arguments.output_directory, arguments.device == "cuda"
    directory.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with torch.device(arguments.device):
        model = build_llama(arguments.hidden, arguments.layers).to(getattr(torch, arguments.dtype))
        tokens = torch.randint(VOCABULARY_PER_HIDDEN * arguments.hidden, (arguments.batch, arguments.length + 1))
    run_step = create_workload(arguments.workload, model, tokens)
    contexts = {name: create_step_context(name, directory / name, model) for name in arguments.recorders}
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in contexts}
    for _ in range(WARM_UP_STEP_COUNT + arguments.steps):
        for name, context in contexts.items():
            samples[name].append(measure_step(run_step, context, is_cuda))
            for later_step in (directory / name).glob("step[1-9]*"):
                shutil.rmtree(later_step)
    results = {}
    for name, steps in samples.items():
        results[name] = {key: statistics.median(step[key] for step in steps[WARM_UP_STEP_COUNT:]) for key in steps[0]}
        files = (path for path in (directory / name).glob("step0/**/*") if path.is_file())
        results[name]["size_bytes"] = sum(path.stat().st_size for path in files)
    if "rankdiff" in results:
        results["rankdiff"]["skipped_seconds"] = measure_skipped_step(directory / "skipped", model)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
