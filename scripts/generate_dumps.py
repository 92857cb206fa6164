#!/usr/bin/env python3
"""Writes seeded msprobe dumps of any layout and size. Needs NumPy only.

generate_dumps.py run golden --layers 8 --micro-batches 4
generate_dumps.py run target --layers 8 --micro-batches 4 --tp 2 --pp 2 --dp 2 --fault nan:5:7
"""

import argparse
import os
from dataclasses import fields
from pathlib import Path

from synthetic.flat_module import write_flat_module
from synthetic.saved_tensors import STORAGES, write_array, write_tensor_dump
from synthetic.settings import FAULTS, Fault, Settings
from synthetic.training import write_run


def parse_fault(text: str) -> Fault:
    kind, layer, rank = text.split(":")
    return Fault(kind, int(layer), int(rank))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(dest="subcommand", required=True)

    def add_subcommand(name: str, description: str) -> argparse.ArgumentParser:
        options = subparsers.add_parser(name, help=description, description=description)
        options.add_argument("output", type=Path, help="must not exist yet")
        options.add_argument("--seed", type=int, default=0, help="runs with the same seed compute the same values")
        return options

    run = add_subcommand("run", "a training run of a small transformer")
    for size in ["tp", "pp", "dp", "layers", "heads", "steps"]:
        run.add_argument(f"--{size}", type=int, default=getattr(Settings, size))
    run.add_argument("--micro-batches", type=int, default=Settings.micro_batches, help="of all replicas together")
    run.add_argument("--fault", type=parse_fault, metavar="KIND:LAYER:RANK", help=f"KIND is one of {', '.join(FAULTS)}")

    flat = add_subcommand("flat", "one module with many API calls")
    flat.add_argument("--calls", type=int, default=1000)
    flat.add_argument("--missing", type=float, default=0, help="the fraction of the calls to omit")

    tensors = add_subcommand("tensors", "a dump with .pt files")
    tensors.add_argument("--megabytes", type=float, default=16)
    tensors.add_argument("--dtype", choices=STORAGES, default="float32")
    tensors.add_argument("--tp", type=int, default=1, help="shards along the last dimension")

    array = add_subcommand("array", "one .npy file of fp32")
    array.add_argument("--elements", type=int, default=1 << 20)
    for options in tensors, array:
        options.add_argument("--noise", type=int, default=0, help="the seed of the round-off")
    return parser


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} already exists")
    try:
        if arguments.subcommand == "run":
            settings = Settings(**{field.name: getattr(arguments, field.name) for field in fields(Settings)})
            write_run(settings, arguments.output, min(os.cpu_count() or 1, settings.dp))
        elif arguments.subcommand == "flat":
            write_flat_module(arguments.output, arguments.calls, arguments.missing, arguments.seed)
        elif arguments.subcommand == "tensors":
            write_tensor_dump(
                arguments.output, arguments.megabytes, arguments.dtype, arguments.tp, arguments.seed, arguments.noise
            )
        else:
            write_array(arguments.output, arguments.elements, arguments.seed, arguments.noise)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
