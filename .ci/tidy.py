#!/usr/bin/python3
"""Run clang-tidy on source files, one directory at a time: tidy.py compile_commands.json FILE...

clang-tidy spends most of its time in library headers, once per translation unit, so the files of a directory are
included into a single translation unit. Files whose internal names collide there are checked separately.
"""

import functools
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The other flags are specific to GCC, whose precompiled headers Clang cannot read.
PARSER_FLAG_PREFIXES = ("-D", "-I", "-isystem", "-std=", "--embed-dir=")
# Tests have fixed seeds, and constant fixtures at namespace scope.
TEST_CHECKS = "--checks=-bugprone-random-generator-seed,-bugprone-throwing-static-initialization"
Flags = tuple[str, ...]


@functools.cache
def find_gcc_directory(compiler: str) -> Path:
    """Return the directory of the build's GCC. By default Clang uses the system's older libstdc++ headers."""
    return Path(subprocess.check_output([compiler, "-print-libgcc-file-name"], text=True).strip()).resolve().parent


def read_flags(database: Path) -> dict[Path, Flags]:
    """Return the Clang flags for each source file of a compilation database."""
    flags_by_file = {}
    for entry in json.loads(database.read_text()):
        compiler, *arguments = shlex.split(entry["command"].replace("-isystem ", "-isystem"))
        flags_by_file[Path(entry["file"]).resolve()] = (
            f"--gcc-install-dir={find_gcc_directory(compiler)}",
            *(argument for argument in arguments if argument.startswith(PARSER_FLAG_PREFIXES)),
        )
    return flags_by_file


def run_tidy(files: list[Path], flags: Flags) -> subprocess.CompletedProcess[str]:
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as source:
        source.writelines(f'#include "{file}"  // NOLINT(bugprone-suspicious-include)\n' for file in files)
        source.flush()
        command = ["clang-tidy-22", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", source.name]
        if files[0].is_relative_to(ROOT / "mpi_tests"):
            command.append(TEST_CHECKS)
        return subprocess.run([*command, "--", *flags, "-ferror-limit=0"], capture_output=True, text=True)


def collect_findings(files: list[Path], flags: Flags) -> str:
    """Return clang-tidy's output, splitting `files` recursively while they do not compile together."""
    process = run_tidy(files, flags)
    if process.returncode == 0:
        return ""
    error_paths = re.findall(r"^(.+?):\d+:\d+: error: .*\[clang-diagnostic-error\]$", process.stdout, re.MULTILINE)
    if not error_paths or len(files) == 1:
        return process.stdout + process.stderr
    separated = [file for file in files[1:] if str(file) in error_paths] or files[len(files) // 2 :]
    remaining = [file for file in files if file not in separated]
    return collect_findings(remaining, flags) + collect_findings(separated, flags)


def resolve_layer_links(report: str) -> str:
    """Replace header paths under the build directory's layers/ with the source paths that they link to."""
    return re.sub(r"^/\S+/layers/[^:\s]+", lambda match: os.path.realpath(match[0]), report, flags=re.MULTILINE)


def main() -> int:
    flags_by_file = read_flags(Path(sys.argv[1]))
    # For files outside the default build, such as the fuzzers. The top layer sees the headers of all other layers.
    default_flags = next(flags for file, flags in flags_by_file.items() if file.parent == ROOT / "src/cli")
    batches: dict[tuple[Path, Flags], list[Path]] = defaultdict(list)
    for file in (Path(name).resolve() for name in sys.argv[2:]):
        batches[file.parent, flags_by_file.get(file, default_flags)].append(file)
    largest_first = sorted(batches, key=lambda key: -sum(file.stat().st_size for file in batches[key]))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        report = "".join(pool.map(lambda key: collect_findings(batches[key], key[1]), largest_first))
    print(resolve_layer_links(report) or f"clang-tidy found nothing in {len(sys.argv) - 2} files")
    return int(bool(report))


if __name__ == "__main__":
    sys.exit(main())
