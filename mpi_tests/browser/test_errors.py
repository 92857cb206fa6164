"""How the report presents an error: its plot, its tokens, its slot, and the links between errors."""

import json
import re

import numpy as np
import pytest

from page import ENTER, PHONE
from reports import DATA, edit_dump, make_report, run_rankdiff, write_run

OPEN_SLOT = ".slot[open] > summary b"
ROPE_FAULT = ("fault_sketch_rope", "sketch_1")
# Returns the mean y of the layer line in the canvas column at each fraction of the plot's width, and the plot's height.
MEASURE_LAYER_LINE = """(fractions) => {
  const canvas = document.getElementById("plot"), context = canvas.getContext("2d");
  const color = parseInt(getComputedStyle(canvas).getPropertyValue("--text").trim().slice(1, 3), 16);
  return [canvas.height, ...fractions.map((fraction) => {
    const { data } = context.getImageData(Math.round(fraction * canvas.width), 0, 1, canvas.height);
    const isOnLine = (y) => Math.abs(data[4 * y] - color) < 12 && data[4 * y + 3] > 180;
    const ys = [...Array(canvas.height).keys()].filter(isOnLine);
    return ys.reduce((sum, y) => sum + y, 0) / ys.length;
  })];
}"""


def is_in_viewport(page, selector):
    return page.run(
        """(selector) => {
      const box = [...document.querySelectorAll(selector)].at(-1).getBoundingClientRect();
      return document.elementFromPoint(box.left + 2, box.bottom - 2)?.closest(selector) != null;
    }""",
        selector,
    )


def write_tensor_run(root, outputs, rank=0):
    """Writes a chain of modules. `outputs` maps each module to its output, which is the next one's input."""
    directory = write_run(root, [*((module, "Net", 1.0) for module in outputs), ("Net", None, 1.0)], rank)
    directory = directory / f"step0/rank{rank}/dump_tensor_data"
    directory.mkdir()

    def add_tensors(dump):
        dump["task"], previous = "tensor", None
        for module, values in outputs.items():
            np.save(directory / f"{module}.npy", values.astype(np.float32))
            entry = dump["data"][f"Module.{module}.forward.0"]
            entry["input_args"] = [previous or entry["input_args"][0]]
            previous = entry["output"][0]
            previous.update(shape=values.shape, data_name=f"{module}.npy", Norm=np.linalg.norm(values))
            previous.update(Max=values.max(), Min=values.min(), Mean=values.mean())
        dump["data"]["Module.Net.forward.0"]["output"] = [previous]

    edit_dump(root, add_tensors, rank)
    return root


def test_threefold_jump_spans_a_sixth_of_the_plot(page, tmp_path):
    """The errors stay within the tolerance, so only the scale can show the jump."""
    for name, error in {"target": 1e-6, "golden": 0}.items():
        layers = [(f"layers.{i}.Block", "Net", 1 + error * (3 if i >= 10 else 1)) for i in range(20)]
        write_run(tmp_path / name, [*layers, ("Net", None, 1.0)])
    page.open(make_report(tmp_path, tmp_path / "target", tmp_path / "golden"))
    height, y_before, y_after = page.run(MEASURE_LAYER_LINE, [0.3, 0.8])
    assert y_before - y_after > height / 6


def test_normalized_plot_keeps_the_errors_in_its_tooltips(page, get_report):
    page.open(get_report(*ROPE_FAULT))
    tooltips, images = [], []
    for _ in range(2):
        images.append(page.run("() => document.getElementById('plot').toDataURL()"))
        page.move_to(*page.find_pixel("#plot", "origin"))
        tooltips.append(page.get_text("#tooltip"))
        page.click("#normalize")
    assert tooltips[0] == tooltips[1] and "origin" in tooltips[0] and images[0] != images[1]


def test_training_run_has_errors_by_token(page, get_report):
    """Under cp 2, the first 4 of 16 tokens keep their RoPE positions if the zigzag order is forgotten."""
    report = get_report(*ROPE_FAULT)
    assert "backward" in report.read_column("nodes/direction")
    page.open(report)
    page.click("#open-tokens")
    line = next(line for line in page.get_texts("#tokens-table tr") if line.startswith("decoder.layers.1"))
    displayed = [float(cell.rstrip("%")) for cell in line.split("\t")[1:]]
    assert [error > 1 for error in displayed] == [False] * 4 + [True] * 12
    printed = re.search(r"(.*) decoder\.layers\.1\n", run_rankdiff("show", report.result, "--tokens").stdout)[1].split()
    assert [cell.endswith("!") for cell in printed] == [False] * 4 + [True] * 12
    assert [float(cell.rstrip("!")) for cell in printed] == pytest.approx(displayed, rel=0.05)


def test_tests_of_a_sketch_show_the_values_and_limits_of_the_result(page, get_report):
    report = get_report(*ROPE_FAULT)
    slots, statuses = report.read_column("tensors/slot"), report.read_column("slots/status")
    nodes, names = report.read_column("slots/node"), report.read_column("slots/name")
    tensor, slot = next(
        item for item in enumerate(slots) if (statuses[item[1]], names[item[1]]) == ("error", "output.0")
    )
    page.open(report)
    page.search("output.0")
    page.go_to(nodes[slot])
    columns = [("relative_l2", "l2_limit"), ("slope", "slope_limit"), ("worst_row_error", "row_limit")]
    for line, column_names in zip(page.get_texts(".slot[open] .tests tr")[1:], columns, strict=True):
        value, limit = (report.read_column("tensors/" + name)[tensor] for name in column_names)
        *cells, mark = line.split("\t")[1:]
        assert [float(cell.split("%")[0]) / 100 for cell in cells] == pytest.approx([value, limit], rel=0.01)
        assert (mark.strip() == "✓") == (abs(value) <= limit)


def test_show_tokens_fails_for_statistics(fault):
    process = run_rankdiff("show", fault.result, "--tokens")
    assert process.returncode == 2 and "--tokens" in process.stderr


def test_header_counts_sketches_as_sketches(page, get_report):
    report = get_report("sketch_1", "sketch_1")
    page.open(report)
    assert f"{report.read_summary()['tensors']['by_sketches']} tensors by sketches" in page.get_text("#verdict")


def test_update_has_its_module_as_label(page, get_report):
    report = get_report("sketch_1", "sketch_1")
    row = report.find_rows(kind="update")[0]
    page.open(report, row)
    assert page.get_text(f"#node-{row} .name").split() == ["update", report.read_column("nodes/module")[row]]


def test_reordered_shards_have_the_metrics_of_the_layout_order(page, tmp_path):
    golden = np.array([1.0, -2, 3, -4, -5, 6, 7, -8])
    shards = [golden[[0, 1, 4, 5]], golden[[2, 3, 6, 7]]]
    for rank, shard in enumerate(shards):
        write_tensor_run(tmp_path / "target", {"a.A": shard, "b.B": shard + 3}, rank)
    write_tensor_run(tmp_path / "golden", {"a.A": golden, "b.B": golden})
    report = make_report(tmp_path, tmp_path / "target", tmp_path / "golden", options=["--tp", 2, 1])
    page.open(report)
    assert page.get_selected_name() == "Module.a.A.forward.0" and "wrong order" in page.get_text(".slot[open]")
    displayed = dict(zip(page.get_texts(".metrics dt"), map(float, page.get_texts(".metrics dd"))))
    expected = np.linalg.norm(np.concatenate(shards) - golden) / np.linalg.norm(golden)
    assert displayed["relative L2"] == pytest.approx(expected, rel=1e-3)


def test_drift_marks_the_weight_with_the_wrong_update(page, get_report):
    report = get_report("fault_hf_norm_decay", "hf_adam")
    origin = report.read_summary()["first_divergence"]
    page.open(report, 0)
    page.click("#open-drift")
    line = "#drift-table tbody:last-child tr:has(td.origin)"
    assert page.get_text(line + " code") == origin["module"] + ".weight"
    assert page.get_text(line + " td:last-child").startswith("error")
    page.click(line + " td:last-child a")
    assert page.get_texts(OPEN_SLOT) == ["parameters.weight"]
    page.click(".slot[open] .explanation a")
    assert page.get_selected_row() == origin["row"]


def test_link_about_a_weight_expands_that_weight(page, fault):
    module = "decoder.layers.3.mlp.linear_fc1"
    row = fault.find_rows(module=module, kind="module")[0]
    page.open(fault, f"{row}/{module}.bias")
    assert page.get_selected_row() == row and page.get_texts(OPEN_SLOT) == ["parameters.bias"]
    page.press("c")
    page.click_count("judged:weights")
    assert page.get_texts(OPEN_SLOT) == ["parameters.weight"]


def test_inherited_error_links_to_its_origin(page, fault):
    page.open(fault, fault.find_rows(module="decoder.layers.3", micro_step=1, cause="inherited")[0])
    page.click("#origin-link")
    assert [page.get_selected_row()] == fault.find_rows(micro_step=1, cause="origin")


def test_first_divergence_is_the_first_error(page, fault):
    page.open(fault)
    page.press("2")
    assert page.get_numbers("#position") == [1, len(fault.find_rows(micro_step=0, status="error"))]
    page.press("n")
    assert page.get_numbers("#position")[0] == 2


def test_next_stops_at_a_send_that_carries_nan(page, get_report):
    report = get_report("fault_nan")
    links = zip(*(report.read_column("links/" + name) for name in ("node", "channel", "operation")))
    send = next(node for node, channel, operation in links if (channel, operation) == ("3>1", "send"))
    page.open(report, send)
    assert "NaN" in page.get_text("#details .heading") and "NaN" in page.get_text(".slot[open] tr.merged")
    page.press("p")
    assert page.get_selected_row() != send
    page.press("n")
    assert page.get_selected_row() == send


def test_collective_expands_the_contributions_of_its_ranks(page, get_report):
    report = get_report("fault_nan")
    collectives = set(report.read_column("links/node"))
    page.open(report, next(row for row in report.find_rows(blamed_ranks="3") if row in collectives))
    assert ["NaN" in line for line in page.get_texts(".slot[open] tr.rank")] == [False, True]


def test_assumed_layout_is_flagged_beside_the_verdict(page, tmp_path):
    for rank in range(2):
        directory = tmp_path / f"run/step0/rank{rank}"
        directory.mkdir(parents=True)
        for path in (DATA / "l0_1/step0").glob("*/*.json"):
            (directory / path.name).write_bytes(path.read_bytes())
    report = make_report(tmp_path, tmp_path / "run")
    page.open(report)
    assumption = report.read_summary()["target"]["assumption"]
    assert assumption and assumption in page.get_text("#notices")


def test_search_finds_a_row_a_source_line_and_a_slot(page, fault):
    page.open(fault)
    row = fault.find_rows(micro_step=1)[5]
    page.press("/")
    page.search(f"#{row}")
    page.press(ENTER)
    assert page.get_selected_row() == row
    source = fault.read_summary()["first_divergence"]["source"]
    page.search(source.split("/")[-1])
    assert page.get_numbers("#position")[-1] == len(fault.find_rows(source=source, micro_step=1))
    page.search("layers.3.mlp.linear_fc1.bias")
    page.press(ENTER)
    assert page.get_texts(OPEN_SLOT) == ["parameters.bias"] and "layers.3.mlp.linear_fc1" in page.get_selected_name()


def test_pooled_decode_calls_are_numbered(page, get_report):
    report = get_report("serve_decode", "serve_score")
    page.open(report, report.find_rows(module="model.layers.0.mlp", kind="module")[0])
    dump = json.loads(next((DATA / "serve_decode/step0").glob("*/dump.json")).read_text())
    call_count = sum(name.startswith("Module.model.layers.0.mlp.Qwen3MLP.forward") for name in dump["data"])
    labels = [label.strip() for label in page.get_texts(".slot[open] tr.rank th")]
    assert call_count > 1 and labels == [f"rank 0, call {call + 1}" for call in range(call_count)]


def test_attention_mask_is_no_overflow(page, fault):
    assert any("masked_fill_" in name for name in fault.read_column("nodes/target_name"))
    page.open(fault)
    assert page.get_text("#filter-overflow .dim") == "0"


def test_rank_statistics_are_visible_at_1280_by_720(page, fault):
    page.open(fault, size=(1280, 720))
    assert is_in_viewport(page, ".slot[open] tr.rank")


def test_verdict_link_scrolls_to_the_details_on_a_phone(page, fault):
    page.open(fault, size=PHONE)
    assert not is_in_viewport(page, "#details h2")
    page.click("#verdict h1 a")
    assert is_in_viewport(page, "#details h2")


def test_drift_shows_names_beside_numbers_on_a_phone(page, get_report):
    page.open(get_report("fault_hf_norm_decay", "hf_adam"), size=PHONE)
    page.click("#open-drift")
    page.run("() => document.getElementById('drift').scrollTo(10000, 0)")
    line = "#drift-table tbody:first-child tr:nth-child(2)"
    assert is_in_viewport(page, line + " code") and is_in_viewport(page, line + " td:last-child")
