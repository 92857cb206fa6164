"""Load a rankdiff result as pandas tables.

    result = rankdiff_result.load("result.h5")
    result.nodes[result.nodes.cause == "origin"]

docs/result-format.md describes the columns. This file depends only on h5py and pandas, so it can be copied anywhere.
"""

from __future__ import annotations

import json
import os
import zlib
from dataclasses import dataclass
from typing import Any

import h5py  # type: ignore[import-not-found]
import pandas as pd  # type: ignore[import-untyped]

FORMAT_VERSIONS = (1, 2)


@dataclass(frozen=True)
class Result:
    """The summary and tables of a result. A table's index is the row number that other tables refer to."""

    summary: dict[str, Any]
    nodes: pd.DataFrame
    slots: pd.DataFrame
    ranks: pd.DataFrame
    rank_values: pd.DataFrame
    tensors: pd.DataFrame
    links: pd.DataFrame
    modules: pd.DataFrame
    tokens: pd.DataFrame

    @property
    def verdict(self) -> str:
        """`same`, `diverged`, `incomplete` or `inconclusive`."""
        return str(self.summary["verdict"])

    @property
    def headline(self) -> str:
        """The verdict in one line, with its reason and coverage."""
        return str(self.summary.get("headline", ""))

    @property
    def doubts(self) -> pd.DataFrame:
        """One row per reason for an `inconclusive` verdict: its `code`, text (`why`) and action (`remedy`)."""
        rows = [{"code": "unspecified", **reason} for reason in self.summary.get("doubts", [])]
        return pd.DataFrame(rows, columns=["code", "why", "remedy"])

    @property
    def coverage(self) -> pd.DataFrame:
        """The `judged` and `recorded` counts per side and category (outputs, weights, gradients and so on)."""
        counts = {
            (side, category): count
            for side in ("target", "golden")
            for category, count in self.summary.get(side, {}).get("coverage", {}).items()
        }
        return pd.DataFrame(
            list(counts.values()),
            pd.MultiIndex.from_tuples(counts, names=["side", "what"]),
            columns=["judged", "recorded"],
        )

    @property
    def drift(self) -> pd.DataFrame:
        """The largest error / tolerance, with one row per layer and per weight, and one column per step."""
        nodes = self.nodes[self.nodes.kind.isin(["module", "gradient"]) & self.nodes.error.notna()]
        layer_by_module = self.modules[self.modules.layer != ""].set_index("module").layer
        layers = nodes.assign(what="layer", name=nodes.module.map(layer_by_module))
        weights = self.slots[self.slots.section == "parameter"].join(self.nodes[["module", "step"]], on="node")
        weights = weights.assign(what="weight", name=weights.module + weights.name.str.removeprefix("parameters"))
        errors = pd.concat([layers, weights])
        ratios = errors.assign(ratio=(errors.error / errors.tolerance).mask(errors.error == 0, 0))
        return (
            ratios.groupby(["what", "name", "step"], sort=False)
            .ratio.max()
            .unstack("step")
            .reindex(pd.MultiIndex.from_frame(ratios[["what", "name"]].dropna().drop_duplicates()))
            .sort_index(axis=1)
        )


def load(path: str | os.PathLike[str]) -> Result:
    """Read the result file at `path` into memory.

    Raises OSError if the file is damaged or not HDF5, and ValueError if it is not a supported rankdiff result.
    """
    # Cluster file systems often do not support locks, and a result file is never modified.
    with h5py.File(path, "r", locking=False) as file:
        try:
            return _read_result(file)
        except (KeyError, RuntimeError) as error:  # h5py raises these for a metadata checksum mismatch
            raise OSError(f"{path}: damaged: {error}") from error


def _read_result(file: h5py.File) -> Result:
    version = file.attrs.get("format_version")
    if version is None:
        raise ValueError(f"{file.filename}: not a rankdiff result")
    if version not in FORMAT_VERSIONS:
        raise ValueError(
            f"{file.filename}: its format version is {version}, but this module supports "
            f"{FORMAT_VERSIONS}; update rankdiff_result"
        )
    lookups: dict[str, Any] = {}
    tables = {
        name: _read_table(file[name], lookups)
        for name in Result.__annotations__
        if name != "summary" and (name != "tokens" or name in file)
    }
    # Files of the first release lack the tokens table.
    tables.setdefault("tokens", pd.DataFrame(columns=["log_probability_gap", "position", "relative_l2", "slot"]))
    if "layer" not in tables["modules"]:
        # Files of earlier releases lack the column. Use the path up to its first index, as in decoder.layers.3.
        tables["modules"]["layer"] = tables["modules"].module.str.extract(r"^(.*?\b\d+\b)", expand=False).fillna("")
    _expand_node_names(tables["nodes"])
    summary = file["summary"][()]
    if version > 1 and zlib.crc32(summary) != file["summary"].attrs["crc32"]:
        raise OSError(f"{file.filename}: its summary is damaged (CRC-32 mismatch)")
    return Result(json.loads(summary), **tables)


def _decode_attribute(attribute: object) -> str:
    """Return `attribute` as str. h5py returns column attributes as str in format 1, and as bytes in format 2."""
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)


def _read_table(group: h5py.Group, lookups: dict[str, Any]) -> pd.DataFrame:
    columns = {}
    for name in group:
        column = group[name]  # items() would yield None for a damaged column instead of raising
        values = column[()]
        if "lookup" in column.attrs:
            lookup = _decode_attribute(column.attrs["lookup"])
            if lookup not in lookups:
                lookups[lookup] = group.file[lookup].asstr()[()]
            texts = lookups[lookup]
            values = pd.Categorical.from_codes(values, texts) if lookup.startswith("/names/") else texts[values]
        columns[name] = values
    return pd.DataFrame(columns)


def _insert_counter(pattern: str, call: int) -> str:
    return str(call).join(pattern.rsplit("{}", 1)) if call >= 0 else pattern


def _expand_node_names(nodes: pd.DataFrame) -> None:
    """Insert the call counters into the name columns, and add `name`: target_name, or golden_name if that is empty."""
    for column, side in ("target_name", "target"), ("golden_name", "golden"), ("recorded_name", "target"):
        nodes[column] = list(map(_insert_counter, nodes[column].tolist(), nodes[f"{side}_call"].tolist()))
    nodes.insert(0, "name", nodes.target_name.where(nodes.target_name != "", nodes.golden_name))
