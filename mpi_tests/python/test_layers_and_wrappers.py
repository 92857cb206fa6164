"""The `layer` column of the modules table, and user-defined `wrappers` in the exports."""

import base64
import json
import re
import sys
import zlib

import h5py
import pytest

from exporting import DATA, ROOT, make_result, make_tensor_record, run_rankdiff, write_run

sys.path.insert(0, str(ROOT / "src/python"))
import rankdiff_result

NUMBERED_LAYERS = ["model.layers.0", "model.layers.1"]


def get_cli_drift_layers(result_path):
    table = run_rankdiff("show", result_path, "--drift").stdout.split("\n\n")[1]
    names = [line.split()[-1] for line in table.splitlines()[1:]]
    return [name for name in names if not name.endswith(("weight", "bias"))]


def get_python_drift_layers(result_path):
    return list(rankdiff_result.load(result_path).drift.loc["layer"].index)


def read_html_strings(page_path):
    """Return the string table of an HTML report, which its last data part holds."""
    parts = re.findall(r'<script type="application/octet-stream">([\w+/=]+)</script>', page_path.read_text())
    return json.loads(zlib.decompress(base64.b64decode(parts[-1])))["texts"]


def write_linear_run(directory, module_paths):
    """Write a run of chained linear modules. Their values depend only on their position in `module_paths`."""
    entries = {
        f"Module.{path}.Linear.forward.0": {
            "input_args": [make_tensor_record(index + 1.0)],
            "input_kwargs": {},
            "output": [make_tensor_record(index + 2.0)],
            "parameters": {"weight": make_tensor_record(index + 10.0, (3, 3))},
        }
        for index, path in enumerate(module_paths)
    }
    return write_run(directory, entries)


@pytest.fixture
def result_path(tmp_path):
    make_result(tmp_path, "fault_hf_norm_decay", "hf_adam")
    return tmp_path / "result.h5"


def test_modules_table_stores_layers(result_path):
    layer_by_module = rankdiff_result.load(result_path).modules.set_index("module").layer
    assert layer_by_module["model.layers.1.mlp.down_proj"] == "model.layers.1"
    assert layer_by_module["model.embed_tokens"] == "model.embed_tokens"
    assert layer_by_module["model"] == ""


def test_cli_and_python_drift_tables_have_the_same_layers(result_path):
    layers = get_cli_drift_layers(result_path)
    assert {"model.embed_tokens", *NUMBERED_LAYERS, "lm_head"} <= set(layers)
    assert get_python_drift_layers(result_path) == layers


def test_format_2_without_layer_column_has_drift_table(result_path):
    expected = run_rankdiff("show", result_path, "--drift").stdout
    with h5py.File(result_path, "r+") as file:
        del file["modules/layer"]
    assert run_rankdiff("show", result_path, "--drift").stdout == expected
    assert get_python_drift_layers(result_path) == NUMBERED_LAYERS


def test_format_1_has_drift_table():
    result_path = DATA / "format_1/statistics.h5"
    expected = [f"decoder.layers.{index}" for index in range(4)]
    assert {"embedding", *expected} <= set(get_cli_drift_layers(result_path))
    assert get_python_drift_layers(result_path) == expected


@pytest.mark.parametrize(
    "config",
    [{"wrappers": ["inner"], "quiet": True}, {"dialects": [{"name": "Custom", "wrappers": "inner"}]}],
)
def test_exports_strip_user_defined_wrappers(tmp_path, config):
    target = write_linear_run(tmp_path / "target", ["fc1", "fc2"])
    golden = write_linear_run(tmp_path / "golden", ["inner.fc1", "inner.proj"])
    config_path = tmp_path / "config.json"
    config_path.write_text(json.dumps(config))
    make_result(tmp_path, target, golden, options=["--config", config_path])
    config_path.unlink()  # `export` must read only the result file

    run_rankdiff(
        "export", tmp_path / "result.h5", "--mapping", tmp_path / "pairs.yaml", "--html", tmp_path / "page.html"
    )
    assert re.findall(r"^ +(\S+): (\S+)", (tmp_path / "pairs.yaml").read_text(), re.MULTILINE) == [("fc2", "proj")]
    strings = read_html_strings(tmp_path / "page.html")
    assert "proj" in strings and "inner.proj" not in strings
