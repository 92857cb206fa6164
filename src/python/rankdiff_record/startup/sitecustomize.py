"""Runs at the start of each Python process under `python -m rankdiff_record`, which puts it on PYTHONPATH.

It imports the recorder only once the process has imported PyTorch, so the script's own environment settings apply.
"""

from __future__ import annotations

import atexit
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

STARTUP_DIRECTORY = Path(__file__).resolve().parent


def start_recording(options: dict[str, Any]) -> None:
    """The command's interpreter may be another one than the launcher's, and lack the package."""
    try:
        if "rankdiff_record" not in sys.modules:
            spec = importlib.util.spec_from_file_location("rankdiff_record", STARTUP_DIRECTORY.with_name("__init__.py"))
            assert spec is not None and spec.loader is not None
            package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(package)
        from rankdiff_record.automatic import AutomaticRecorder

        AutomaticRecorder(**options).install_hooks()
    except Exception as error:
        print(f"rankdiff_record: cannot record in {sys.executable}: {error!r}", file=sys.stderr)


class TorchFinder:
    """Starts the recording after `import torch`. Libraries also look up the spec without importing it."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._is_active = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or not self._is_active:
            return None
        self._is_active = False
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_active = True
        if spec is not None and spec.loader is not None:
            execute_original = spec.loader.exec_module

            def execute_module(module: ModuleType) -> None:
                execute_original(module)
                if module.__name__ == name and self._is_active:
                    self._is_active = False
                    start_recording(self._options)

            vars(spec.loader)["exec_module"] = execute_module
        return spec


def report_empty_run(directory: str, process_id: int, start_time: float) -> None:
    """Only the command's own process reports, after its workers have exited."""
    paths = Path(directory).glob("step*/rank*/trace.npz")
    if os.getpid() == process_id and not any(path.stat().st_mtime >= start_time for path in paths):
        print(f"rankdiff_record: no step was recorded in {directory}", file=sys.stderr)


def import_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != str(STARTUP_DIRECTORY)]
    own_module = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own_module)


if __name__ == "sitecustomize":
    if options := json.loads(os.environ.get("RANKDIFF_RECORD_OPTIONS", "{}")):
        atexit.register(report_empty_run, options["directory"], options.pop("process_id"), options.pop("start_time"))
        sys.meta_path.insert(0, TorchFinder(options))
    import_shadowed_sitecustomize()
