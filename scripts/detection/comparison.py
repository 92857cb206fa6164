"""Runs `rankdiff compare`."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Comparison:
    """`summary` is empty if the program wrote none. `output` holds the command and both standard streams."""

    exit_status: int
    summary: dict[str, Any]
    output: str

    @property
    def verdict(self) -> str:
        return str(self.summary.get("verdict", "failed"))

    @property
    def first_divergence(self) -> dict[str, Any]:
        return self.summary.get("first_divergence") or {}


def run_comparison(program: Path, target: Path, golden: Path, *flags: str) -> Comparison:
    with tempfile.TemporaryDirectory() as directory:
        summary_path = Path(directory, "summary.json")
        options = ["--quiet", "-o", f"{directory}/result.h5", "--summary", str(summary_path)]
        command = [str(program), "compare", str(target), str(golden), *flags]
        process = subprocess.run(command + options, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        summary = json.loads(summary_path.read_text()) if summary_path.exists() else {}
    return Comparison(process.returncode, summary, f"{' '.join(command)}\n{process.stdout}{process.stderr}")
