"""Records an unmodified PyTorch script: python -m rankdiff_record -o RUN -- COMMAND..."""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

STARTUP_DIRECTORY = Path(__file__).resolve().with_name("startup")
OPTIONS_VARIABLE = "RANKDIFF_RECORD_OPTIONS"  # startup/sitecustomize.py reads it.


def parse_steps(text: str) -> list[tuple[int, int]]:
    """Returns inclusive intervals."""
    matches = [re.fullmatch(r"(\d+)(?:-(\d+))?", item) for item in text.split(",")]
    intervals = [(int(match[1]), int(match[2] or match[1])) for match in matches if match]
    if len(intervals) < len(matches) or any(first > last for first, last in intervals):
        raise argparse.ArgumentTypeError(f"expected step numbers and ascending ranges, as in 0-3,8, not {text!r}")
    return intervals


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m rankdiff_record",
        usage="%(prog)s -o RUN [options] -- COMMAND...",
        description="Record the PyTorch models of an unmodified script, also under torchrun or accelerate launch.",
    )
    parser.add_argument("-o", "--output", metavar="RUN", required=True, type=Path, help="the run's directory")
    parser.add_argument("--steps", metavar="LIST", type=parse_steps, help="only these steps, as in 0-3,8")
    parser.add_argument("--modules", metavar="PATTERN", nargs="+", help="only these modules, as in '*.layers.3'")
    parser.add_argument("--overwrite", action="store_true", help="delete an earlier recording instead of moving it")
    parser.add_argument("command", metavar="COMMAND", nargs="+", help="the command and its arguments")
    return parser


def main() -> None:
    """Replaces this process with the command, which thus receives the signals and sets the exit status."""
    parser = build_parser()
    arguments = parser.parse_args()
    directory = arguments.output.resolve()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        parser.exit(2, f"rankdiff_record: cannot write to {directory}: {error.strerror}\n")
    os.environ[OPTIONS_VARIABLE] = json.dumps(
        {
            "directory": str(directory),
            "step_intervals": arguments.steps,
            "modules": arguments.modules,
            "overwrite": arguments.overwrite,
            "process_id": os.getpid(),
            "start_time": time.time(),
        }
    )
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP_DIRECTORY), os.environ.get("PYTHONPATH")]))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which the command would inherit.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(arguments.command[0], arguments.command)
    except OSError as error:
        print(f"rankdiff_record: cannot run {arguments.command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    main()
