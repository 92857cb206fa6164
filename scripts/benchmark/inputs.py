"""The benchmark's inputs. Each is generated on first use and cached in the scratch directory."""

import itertools
import random
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from .measure import MEGABYTE, BenchmarkError, Command

SCRIPTS = Path(__file__).resolve().parents[1]

# The recorded runs, with the generator settings for a run of the same layout and a similar size.
RECORDED_RUNS = {
    "gpt_1": {"layers": 4, "micro_batches": 3},
    "gpt_tp2": {"layers": 4, "micro_batches": 3, "tp": 2},
    "gpt_tp2_pp2": {"layers": 4, "micro_batches": 3, "tp": 2, "pp": 2},
    "deep_bf16_1": {"layers": 32, "micro_batches": 2},
    "deep_bf16_tp4_pp2": {"layers": 32, "micro_batches": 2, "tp": 4, "pp": 2},
    "large_1": {"layers": 32, "micro_batches": 19},
    "large_tp4_pp2": {"layers": 32, "micro_batches": 19, "tp": 4, "pp": 2},
    "large_tp2_pp4": {"layers": 32, "micro_batches": 19, "tp": 2, "pp": 4},
}


def list_files(paths: Iterable[Path], pattern: str = "*.*") -> list[Path]:
    return [file for path in paths for file in (sorted(path.rglob(pattern)) if path.is_dir() else [path])]


def get_size_mb(*paths: Path) -> float:
    return sum(file.stat().st_size for file in list_files(paths)) / MEGABYTE


def warm_page_cache(paths: Iterable[Path]) -> None:
    for path in list_files(paths):
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def check_call(command: Command) -> None:
    if subprocess.run(command).returncode:
        raise BenchmarkError(f"command failed: {' '.join(map(str, command))}")


class Inputs:
    def __init__(self, scratch: Path, corpus: Path | None) -> None:
        self.scratch, self.corpus = scratch, corpus

    @cached_property
    def python(self) -> str:
        """The path of a Python that has NumPy: the current one, or otherwise the system's."""
        probe = subprocess.run([sys.executable, "-c", "import numpy"], capture_output=True)
        return "/usr/bin/python3" if probe.returncode else sys.executable

    def get_cached(self, name: str, create: Callable[[Path], None]) -> Path:
        path = self.scratch / name
        if not path.exists():
            print(f"bench: creating {path}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=self.scratch) as partial:
                create(Path(partial, name))
                Path(partial, name).rename(path)
            check_call(["sync", "--file-system", path])  # keeps the write-back out of the next timing
        return path

    def generate(self, subcommand: str, **options: float | str) -> Path:
        """Returns the cached output of `generate_dumps.py SUBCOMMAND` with `options`."""
        name = "-".join([subcommand, *(f"{key}_{value}".replace(":", "_") for key, value in sorted(options.items()))])
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        return self.get_cached(
            name + ".npy" * (subcommand == "array"),
            lambda path: check_call([self.python, "-B", SCRIPTS / "generate_dumps.py", subcommand, path, *flags]),
        )

    def get_recorded_run(self, name: str) -> Path:
        if self.corpus is None:
            return self.generate("run", **RECORDED_RUNS[name])
        archives = sorted(self.corpus.glob("*.tar.xz"))

        def unpack(path: Path) -> None:
            for archive in archives:
                with tarfile.open(archive) as tar:
                    tar.extractall(path, (member for member in tar if Path(member.name).parts[0] in RECORDED_RUNS))

        return self.get_cached("corpus", unpack) / name

    def get_shape_table(self, rows: int) -> Path:
        """Returns a profiler's shape table: operators with random sizes, each under 20 layouts."""
        layouts = list(itertools.product([1, 2, 4, 8, 16], [1, 2], [1, 2]))

        def write(path: Path) -> None:
            generator = random.Random(0)
            with path.open("w") as file:
                file.write("op,tp,cp,ep,seq_length,input_shape,output_shape\n")
                for operator in range(rows // len(layouts)):
                    inner, outer = 64 * generator.randint(1, 64), 64 * generator.randint(1, 64)
                    is_expert = generator.random() < 0.2
                    for tp, cp, ep in layouts:
                        tokens = 4096 // cp * (ep if is_expert else 1)
                        shapes = f'"{tokens},{inner};{inner},{outer // tp}","{tokens},{outer // tp}"'
                        file.write(f"MatMul_{operator},{tp},{cp},{ep},4096,{shapes}\n")

        return self.get_cached(f"shapes-rows_{rows}.csv", write)

    def make_parse_floor_command(self, *runs: Path) -> Command:
        source = Path(__file__).with_name("parse_floor.cpp")
        flags = ["-O2", "-march=native", "-std=c++20", "-pthread", "-lsimdjson"]
        program = self.get_cached("parse_floor", lambda path: check_call(["c++", source, *flags, "-o", path]))
        return [program, *list_files(runs, "*.json")]


def make_read_floor_command(*paths: Path) -> Command:
    """Returns a command that only reads the tensor files, with two concurrent `cat` processes."""
    files = list_files(paths, "*.pt")
    script = 'n=$(($# / 2)); cat "${@:1:n}" & cat "${@:n+1}" && wait $!'
    return ["bash", "-c", script, "read_floor", *files]
