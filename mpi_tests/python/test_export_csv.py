"""`export --csv`, parsed with Python's csv module, and the behavior that all export formats share."""

import csv
import math
import random

import h5py
import pytest

from exporting import DATA, FAULTY_NODE, ROOT, make_result, make_tensor_record, read_dump_file, run_rankdiff, write_run


def export_rows(directory, *runs):
    make_result(directory, *runs)
    run_rankdiff("export", directory / "result.h5", "--csv", directory / "slots.csv")
    with open(directory / "slots.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, strict=True))


def test_rows_contain_pooled_statistics_and_statuses(tmp_path):
    rows = export_rows(tmp_path, "fault_no_allreduce", "gpt_1")
    with h5py.File(tmp_path / "result.h5") as file:
        assert [int(row["node"]) for row in rows] == file["slots/node"][:].tolist()
    by_name = {(row["target_name"], row["slot"]): row for row in rows}

    name = "Module.0.module.decoder.layers.0.mlp.linear_fc1.ColumnParallelLinear.forward.0"
    shards = [read_dump_file("fault_no_allreduce", rank)["data"][name]["output"][0] for rank in (0, 1)]
    golden = read_dump_file("gpt_1")["data"][name]["output"][0]
    row = by_name[name, "output.0"]
    assert (row["status"], row["target_placement"], row["target_ranks"]) == ("pass", "sharded", "0-1")
    assert float(row["target_max"]) == max(shard["Max"] for shard in shards)
    assert float(row["target_norm"]) == pytest.approx(math.hypot(*(shard["Norm"] for shard in shards)), rel=1e-12)
    assert int(row["target_elements"]) == math.prod(golden["shape"])
    assert (float(row["golden_mean"]), row["golden_shape"]) == (golden["Mean"], str(golden["shape"]))

    fault = by_name[FAULTY_NODE, "output.0"]
    assert (fault["status"], fault["node_cause"], fault["blamed_ranks"]) == ("error", "origin", "2-3")
    assert fault["target_max"] == "", "a partial sum has no Max"


def test_one_run_has_no_golden_columns_and_keeps_nan(tmp_path):
    rows = export_rows(tmp_path, "fault_nan")
    assert not [column for column in rows[0] if column.startswith("golden")]
    assert {"nan", "inf"} <= {row["target_max"] for row in rows if row["status"] == "error"}
    documented = (ROOT / "docs" / "exports.md").read_text()
    assert [column for column in rows[0] if f"`{column}`" not in documented] == []


def test_no_cell_is_a_formula(tmp_path):
    rng = random.Random(5)
    texts = ["".join(rng.choices("=+-@\t\r\n \",;'\\a1é", k=rng.randint(1, 6))) for _ in range(300)]
    entries = {
        f"{text}.{i}.forward": {
            "input_args": [{**make_tensor_record(), "Min": -math.inf}, {"type": "str", "value": text}],
            "output": [make_tensor_record()],
        }
        for i, text in enumerate(texts)
    }
    run = write_run(tmp_path / "run", entries, ["File =cmd(), line 1, in f, \n x"])
    rows = export_rows(tmp_path, run, run)
    assert len(rows) == 3 * len(texts)
    for row in rows:
        assert None not in row and None not in row.values()
        for cell in row.values():
            assert not cell.lstrip().startswith(("=", "+", "-", "@")) or math.isfinite(float(cell))
    for text, row in zip(texts, rows[1::3]):
        escaped = "".join(f"\\x{ord(character):02x}" if character < " " else character for character in text)
        assert row["target_shape"] in (escaped, f"'{escaped}")


def test_all_formats_are_exported_from_result_file_alone(tmp_path):
    run = write_run(
        tmp_path / "run",
        {"Torch.add.0.forward": {"input_args": [make_tensor_record()], "output": [make_tensor_record()]}},
    )
    make_result(tmp_path, run)
    run.rename(tmp_path / "gone")
    out = tmp_path / "out"
    run_rankdiff("export", tmp_path / "result.h5", "--dump", out, "--csv", out / "a.csv", "--vis-db", out / "a.vis.db")
    assert sorted(path.name for path in out.iterdir()) == ["a.csv", "a.vis.db", "step0"]


@pytest.mark.parametrize(
    "arguments, expected_value",
    [
        ("result.h5", "--csv"),
        ("result.h5 --csv result.h5", "result.h5: "),
        ("result.h5 --csv a.csv --vis-db link.h5", "link.h5: "),
        ("result.h5 --dump result.h5", "result.h5: "),
        ("result.h5 --csv a --vis-db ./a", "a: "),
        ("result.h5 --dump new --csv a.csv --vis-db absent/a.vis.db", "absent/a.vis.db: "),
        ("summary.json --dump new --csv a.csv", "summary.json: "),
        ("result.h5 --dump run", "run"),
        ("result.h5 --dump run/step0", "run/step0"),
        ("result.h5 --dump run/step0/rank0", "run/step0/rank0"),
    ],
)
def test_rejected_export_changes_nothing(tmp_path, monkeypatch, arguments, expected_value):
    def read_files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    write_run(tmp_path / "run", {})
    make_result(tmp_path, DATA / "conv_1")
    (tmp_path / "link.h5").symlink_to("result.h5")
    monkeypatch.chdir(tmp_path)
    before = read_files()
    assert expected_value in run_rankdiff("export", *arguments.split(), exit_status=2).stderr
    assert read_files() == before
