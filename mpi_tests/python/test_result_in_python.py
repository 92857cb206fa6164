"""The rankdiff_result module, its example script, and the code and tables in the docs of the result file."""

import os
import re
import subprocess
import sys

import h5py
import pytest

from exporting import DATA, FAULTY_MODULE, FAULTY_NODE, ROOT, make_result, read_dump_file

sys.path[:0] = [str(ROOT / "scripts"), str(ROOT / "src/python")]
import plot_errors  # noqa: E402
import rankdiff_result  # noqa: E402

FORMAT_PAGE = (ROOT / "docs" / "result-format.md").read_text()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("result")
    make_result(output_directory, "fault_no_allreduce", "gpt_1")
    return output_directory


def extract_python_code(page):
    return re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]


def test_tables_are_readable(directory):
    result = rankdiff_result.load(directory / "result.h5")
    assert result.summary["verdict"] == "diverged"
    assert result.nodes.status.value_counts().to_dict() == result.summary["nodes"]
    origin = result.nodes.loc[result.summary["first_divergence"]["row"]]
    assert (origin["name"], origin.module, origin.cause) == (FAULTY_NODE, FAULTY_MODULE, "origin")
    assert origin.recorded_name in read_dump_file("fault_no_allreduce", rank=2)["data"]
    assert set(read_dump_file("gpt_1")["data"]) <= set(result.nodes.golden_name)
    weight = result.slots.query("node == @origin.name and name == 'parameters.weight'")
    assert weight.golden_norm.item() == read_dump_file("gpt_1")["data"][FAULTY_NODE]["parameters"]["weight"]["Norm"]
    ranks = result.ranks[result.ranks.side == "target"]
    assert ranks[["rank", "tp", "pp"]].values.tolist() == [[0, 0, 0], [1, 1, 0], [2, 0, 1], [3, 1, 1]]
    assert result.tensors.empty


@pytest.mark.parametrize(
    "attributes, message",
    [({}, "not a rankdiff result"), ({"format": "rankdiff result", "format_version": 3}, "format version is 3")],
)
def test_other_files_are_rejected(tmp_path, attributes, message):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file.attrs.update(attributes)
    with pytest.raises(ValueError, match=f"other.h5: .*{message}"):
        rankdiff_result.load(tmp_path / "other.h5")


def test_released_file_of_format_1_is_loaded():
    result = rankdiff_result.load(DATA / "format_1/statistics.h5")
    assert result.nodes.status.value_counts().to_dict() == result.summary["nodes"]
    assert result.nodes.module[result.summary["first_divergence"]["row"]] == FAULTY_MODULE


def test_corrupt_file_is_rejected(directory, tmp_path):
    content = (directory / "result.h5").read_bytes()
    with h5py.File(directory / "result.h5") as file:
        status_description = file["nodes/status"].attrs["about"]
        chunks = [file[name].id.get_chunk_info(0) for name in ("strings", "slots/golden_norm")]
    for offset in content.index(status_description), *(chunk.byte_offset + chunk.size // 2 for chunk in chunks):
        (tmp_path / "damaged.h5").write_bytes(content[:offset] + b"damaged!" + content[offset + 8 :])
        with pytest.raises(OSError):
            rankdiff_result.load(tmp_path / "damaged.h5")


def test_drift_jumps_at_the_faulty_layer(tmp_path):
    make_result(tmp_path, "fault_hf_norm_decay", "hf_adam")
    drift = rankdiff_result.load(tmp_path / "result.h5").drift
    assert list(drift.columns) == [0, 1, 2, 3, 4] and (drift[0] < 1).all()
    weights = drift.loc["weight"]
    assert sorted(weights.index[weights[1] > 1]) == sorted(name for name in weights.index if "norm" in name)
    assert list(drift.loc["layer"].index) == [
        "model.embed_tokens",
        "model.rotary_emb",
        "model.layers.0",
        "model.layers.1",
        "model.norm",
        "lm_head",
    ]


def test_example_draws_a_column_for_each_step(tmp_path):
    make_result(tmp_path, "steps_tp2_sp", "steps_1")
    subprocess.run(
        [sys.executable, "-B", plot_errors.__file__, "result.h5"],
        cwd=tmp_path,
        check=True,
        env=os.environ | {"PYTHONPATH": str(ROOT / "src/python")},
    )
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
    figure = plot_errors.plot_drift(rankdiff_result.load(tmp_path / "result.h5"))
    assert [text.get_text() for text in figure.axes[0].get_xticklabels()] == ["0", "1"]


def test_format_page_example_decodes_names(directory, monkeypatch):
    monkeypatch.chdir(directory)
    code, names = extract_python_code(FORMAT_PAGE), {}
    assert len(code.splitlines()) == 5
    exec(code, names)
    names["file"].close()
    nodes = names["nodes"]
    assert nodes[nodes.cause == "origin"]["name"].iloc[0] == FAULTY_NODE
    assert nodes["name"].tolist() == rankdiff_result.load("result.h5").nodes["name"].tolist()


def test_code_of_the_python_page_runs(directory, monkeypatch, capsys):
    monkeypatch.chdir(directory)
    exec(extract_python_code((ROOT / "docs" / "python.md").read_text().split("## Loading a result")[1]), {})
    assert capsys.readouterr().out.startswith("diverged\n")


def read_documented_types(table):
    section = FORMAT_PAGE.split(f"\n## `{table}`\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?`) \| \*?(\w+)\*? \| .+ \|$", section, re.MULTILINE)
    return {name: kind for names, kind in rows for name in re.findall(r"`(\w+)`", names)}


def get_column_type(column):
    lookup = column.attrs.get("lookup", b"").decode()
    return {"": str(column.dtype), "/strings": "text", "/stacks": "stack"}.get(lookup, lookup.split("/")[-1])


def test_format_page_has_every_column_with_its_type(directory):
    with h5py.File(directory / "result.h5") as file:
        for name in [*file.attrs, *(f"/{name}" for name in file if name != "names")]:
            assert f"`{name}`" in FORMAT_PAGE
        tables = [name for name, item in file.items() if isinstance(item, h5py.Group) and name != "names"]
        assert set(tables) == set(rankdiff_result.Result.__annotations__) - {"summary"}
        for table in tables:
            assert read_documented_types(table) == {
                name: get_column_type(column) for name, column in file[table].items()
            }
        for name, values in file["names"].items():
            listed = re.findall(r"`(\w+)`", "".join(re.findall(rf"^\| \*{name}\*.*", FORMAT_PAGE, re.MULTILINE)))
            assert name == "dtype" or set(values.asstr()[:]) - {""} <= set(listed)
