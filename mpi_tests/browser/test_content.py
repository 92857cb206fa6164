"""The values that the report shows, for real runs and for edge cases."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest

from reports import DATA, Report, edit_dump, make_report, run_rankdiff, write_run

GENERATOR = Path(__file__).parents[2] / "scripts/generate_dumps.py"
CHUNK_ROWS = 1 << 14
WORST_ELEMENT = ".slot[open] .metrics + dl dd"
TP2_CP2 = ("--tp", 2, 1, "--cp", 2, 1)


def expand_slots(page):
    page.run("() => document.querySelectorAll('.slot').forEach((slot) => (slot.open = true))")
    page.wait_until("!document.querySelector('.slot > summary:last-child')")


def test_rank_statistics_match_the_dump(page, fault):
    page.open(fault)
    displayed = [line.split("\t") for line in page.get_texts(".slot[open] tr.rank")]
    assert [line[0].split()[1] for line in displayed] == ["2", "3"]
    for rank, line in zip((2, 3), displayed):
        dump = json.loads((DATA / f"fault_no_allreduce/step0/rank{rank}/dump.json").read_text())
        output = dump["data"]["Module.0.module.decoder.layers.0.mlp.linear_fc2.RowParallelLinear.forward.0"]["output"]
        expected = [output[0][name] for name in ("Max", "Min", "Mean", "Norm")]
        assert [float(cell) for cell in line[1:]] == pytest.approx(expected, rel=1e-6)
    assert "partial" in page.get_text(".slot[open]")
    assert "mlp.py" in page.get_text(".stack .caller")


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """A result whose tables span several HDF5 chunks."""
    directory = tmp_path_factory.mktemp("long")
    sizes = ["--layers=2", "--micro-batches=80", "--tp=2"]
    subprocess.run([sys.executable, "-B", GENERATOR, "run", directory / "run", *sizes], check=True)
    return make_report(directory, directory / "run")


def test_any_node_has_the_slots_and_rank_values_of_the_result(page, long_run):
    owners, names = long_run.read_column("slots/node"), long_run.read_column("slots/name")
    valued_slots = long_run.read_column("rank_values/slot")
    rank_values = Counter(valued_slots)
    page.open(long_run)
    boundary_slots = [CHUNK_ROWS - 1, CHUNK_ROWS, *valued_slots[CHUNK_ROWS - 1 : CHUNK_ROWS + 1], valued_slots[-1]]
    assert len(boundary_slots) == 5
    for row in {CHUNK_ROWS, *(owners[slot] for slot in [0, -1, *boundary_slots])}:
        page.go_to(row)
        slots = [slot for slot, owner in enumerate(owners) if owner == row]
        assert page.get_texts(".slot > summary b") == [names[slot] for slot in slots]
        expand_slots(page)
        assert len(page.get_texts("tr.rank")) == sum(rank_values[slot] for slot in slots)


def test_element_metrics_match_numpy(page, tmp_path):
    golden = np.array([1, 2, 3, 4], np.float32)
    target = golden[[0, 3, 2, 1]]  # with the same statistics
    for name, values in {"target": target, "golden": golden}.items():
        directory = write_run(tmp_path / name, [("a.A", None, 2.0)]) / "step0/rank0"
        dump = json.loads((directory / "dump.json").read_text())
        dump["data"]["Module.a.A.forward.0"]["output"][0]["data_name"] = "output.npy"
        (directory / "dump.json").write_text(json.dumps({**dump, "task": "tensor"}))
        (directory / "dump_tensor_data").mkdir()
        np.save(directory / "dump_tensor_data/output.npy", values)
    page.open(make_report(tmp_path, tmp_path / "target", tmp_path / "golden"))
    displayed = dict(zip(page.get_texts(".metrics dt"), map(float, page.get_texts(".metrics dd"))))
    assert displayed["cosine similarity"] == pytest.approx(target @ golden / (golden @ golden), rel=1e-6)
    assert displayed["L2 distance"] == pytest.approx(np.linalg.norm(target - golden), rel=1e-3)
    target_value, golden_value, index, rank = page.get_numbers(WORST_ELEMENT)
    assert (target_value, golden_value, index, rank) == (4, 2, 1, 0)


def test_worst_element_has_global_coordinates_and_rank(page, get_report):
    report = get_report("tiny_tp2_cp2_sp", "tiny_1", options=TP2_CP2)
    tensor = max(range(len(ranks := report.read_column("tensors/worst_rank"))), key=ranks.__getitem__)
    row = report.read_column("slots/node")[report.read_column("tensors/slot")[tensor]]
    expected = re.compile(re.escape(report.read_column("tensors/worst_place")[tensor]) + r"\D+rank 3")
    page.open(report, row)
    expand_slots(page)
    assert expected.search(page.get_text("#details"))
    assert expected.search(run_rankdiff("show", report.result, f"#{row}").stdout)


def test_format_1_result_shows_the_flat_index(page, tmp_path):
    old = Report(tmp_path)
    assert run_rankdiff("export", DATA / "format_1/tensors.h5", "--html", old.html).returncode == 0
    page.open(old)
    with h5py.File(DATA / "format_1/tensors.h5") as file:
        assert page.get_numbers(WORST_ELEMENT)[-1] in file["tensors/worst_index"][:]
    assert "rank" not in page.get_text(WORST_ELEMENT)


def test_estimates_from_sketches_are_labeled_and_show_no_nan(page, tmp_path):
    report = make_report(tmp_path, "tiny_tp2_cp2_sp", "tiny_1", options=TP2_CP2)
    with h5py.File(report.result, "r+") as file:
        tensors = file["tensors"]
        for name, column in tensors.items():
            if column.dtype == np.float64 and name not in ("relative_l2", "euclidean_distance"):
                column[:] = np.nan
        tensors["is_estimate"][:], tensors["worst_index"][:], tensors["worst_row_error"][:] = 2, -1, 0.25
    assert run_rankdiff("export", report.result, "--html", report.html).returncode == 0
    row = report.read_column("slots/node")[report.read_column("tensors/slot")[-1]]
    page.open(report, row)
    expand_slots(page)
    assert page.get_texts(".estimate") and "25%" in page.get_text("#details")
    for text in page.get_text("#details"), run_rankdiff("show", report.result, f"#{row}").stdout:
        assert "sketch" in text and re.search(r"0\.25\b|25%", text)
        assert "nan" not in text.lower() and "cosine" not in text


@pytest.mark.parametrize("dtype, extremes", [("int64", [(7, 0), (9, 1)]), ("bool", [(True, False), (False, False)])])
def test_integer_tensors_have_no_mean_or_norm_on_any_rank(page, tmp_path, dtype, extremes):
    for rank, (high, low) in enumerate(extremes):
        ids = {
            "type": "torch.Tensor",
            "dtype": "torch." + dtype,
            "shape": [4],
            "Max": high,
            "Min": low,
            "Mean": None,
            "Norm": None,
            "requires_grad": False,
        }
        run = write_run(tmp_path / "run", [("Net", None, 2.0)], rank)
        edit_dump(run, lambda dump, ids=ids: dump["data"]["Module.Net.forward.0"]["input_args"].append(ids), rank)
    report = make_report(tmp_path, run, options=["--tp", 2])
    page.open(report)
    expand_slots(page)
    assert [line.split("\t")[1:] for line in page.get_texts("tr.rank")] == [
        [str(int(high)), str(int(low)), "–", "–"] for high, low in extremes
    ]
    assert "nan" not in run_rankdiff("show", report.result, "#0").stdout


def test_mismatching_child_input_is_expanded(page, get_report):
    """The module's own input.1 passes."""
    report = get_report("fault_dev_overlap_wgrad_gain", "gpt_1")
    origin = report.read_summary()["first_divergence"]
    page.open(report)
    assert page.get_selected_row() == origin["row"] and "input.1" in page.get_texts(".slot.pass > summary b")
    assert (
        page.get_texts(".slot[open] > summary b") == page.get_texts(".slot.error[open] > summary b") == [origin["slot"]]
    )
    page.click("#details section a")
    assert page.get_selected_name() in origin["explanation"]


def test_replicas_that_share_their_experts_are_listed_together(page, get_report):
    report = get_report("fault_expert_order", "twin_mixtral")
    origin = report.read_summary()["first_divergence"]
    assert origin["replica"] == 1 and report.read_column("nodes/replica")[origin["row"]] == 0
    page.open(report)
    assert "replica 1" in page.get_text("#verdict") and page.get_numbers("#replica :checked") == [1, 0, 1]
    assert "◆" in page.get_text("#replica :checked")
    assert "replicas 0-1" in page.get_text("#details") and "replica 1" in page.get_text("#details")
    page.select_option("#micro_step", -1)
    assert page.get_selected_row() in report.find_rows(replica=1, micro_step=-1)
    displayed = run_rankdiff("show", report.result, f"#{origin['row']}", "--replica", 1).stdout
    assert "replica 1" in displayed and "replicas 0-1" in displayed


def test_gradient_scale_is_shown_only_where_it_applies(page, get_report):
    report = get_report("gpt_dp2", "gpt_1")
    forward, backward = report.find_rows(module="decoder", kind="module", replica=0, micro_step=0)
    page.open(report, row=backward)
    assert page.get_numbers(".gradient-scale") == [2]
    page.go_to(forward)
    assert page.get_texts(".gradient-scale") == []


def test_a_send_links_to_its_receive(page, fault):
    link = fault.read_column("links/operation").index("send")
    send = fault.read_column("links/node")[link]
    page.open(fault, row=send)
    page.click(".peer a")
    assert fault.read_column("nodes/target_ranks")[page.get_selected_row()] == "2-3"
    assert re.search(r"receive\D+0, rank 0 → 2", page.get_text("#details"))
    page.go_back()
    assert page.get_selected_row() == send


def test_a_gradient_all_reduce_links_to_the_other_replica(page, get_report):
    report = get_report("gpt_dp2")
    last_calls = set(report.find_rows(replica=0, micro_step=-1))
    page.open(report, row=min(last_calls & set(report.read_column("links/node"))))
    assert page.get_text("h1").split()[0] == "SAME"
    page.click(".peer a")
    assert page.get_value("#replica") == "1" and "all_reduce" in page.get_selected_name()


def test_markup_in_a_dump_stays_text(page, tmp_path):
    markup = "</script><!--<img src=x onerror=alert(1)>&amp;{}\"'"
    runs = [
        write_run(tmp_path / f"<i>{value}", [(f"{markup}.Odd", "Net", value), ("Net", None, value)])
        for value in (3.0, 2.0)
    ]
    page.open(make_report(tmp_path, *runs))
    for selector in ("h1", ".row[aria-selected=true]", "#details h2", ".stack"):
        assert markup in page.get_text(selector)
    assert "<i>3.0" in page.get_text("#runs")
    page.move_to(*page.find_pixel("#plot", "origin"))
    assert markup in page.get_text("#tooltip")
    assert page.get_texts("img, i") == []


def test_content_security_policy_blocks_other_scripts(page, fault, tmp_path):
    edited = Report(tmp_path)
    edited.html.write_text(fault.html.read_text().replace("</body>", "<script>document.body.id = 'ran'</script>"))
    page.open(edited)
    assert page.get_texts("#ran") == []
    assert "policy: script-src-elem" in page.browser.errors
    page.browser.errors.clear()


def test_corrupt_page_shows_an_error(page, fault, tmp_path):
    text = fault.html.read_text()
    end = text.index("</script>")
    damaged = tmp_path / "damaged.html"
    damaged.write_text(text[: end - 400] + text[end:])
    page.load(damaged)
    assert page.run("() => document.body.dataset.state") == "failed"
    assert page.is_visible("#failure") and not page.is_visible("h1")
    page.browser.errors.clear()  # Firefox logs the broken stream


def test_size_limited_page_keeps_the_origin_and_lists_omissions(page, fault, tmp_path):
    short = Report(tmp_path)
    assert run_rankdiff("export", fault.result, "--html", short.html, "--html-size", 0.01).returncode == 0
    assert short.html.stat().st_size < fault.html.stat().st_size
    page.open(short)
    assert "1 of 3" in page.get_text("#notices")
    assert "output.0" in page.get_text(".slot[open]")
    page.press("k")
    assert f"rankdiff show RESULT.h5 '#{page.get_selected_row()}'" in page.get_text("#details")
    page.press("]")
    assert page.get_numbers("#tree-note")[0] == len(fault.find_rows(micro_step=1))
    row = fault.find_rows(micro_step=1)[5]
    page.go_to(row)
    assert f"rankdiff show RESULT.h5 '#{row}'" in page.get_text("#message")


def test_one_bad_rank_among_hundreds_is_visible(page, tmp_path):
    for rank in range(300):
        write_run(tmp_path / "wide", [("a.A", "Net", 5.0 if rank == 277 else 2.0), ("Net", None, 2.0)], rank)
    golden = write_run(tmp_path / "one", [("a.A", "Net", 2.0), ("Net", None, 2.0)])
    page.open(make_report(tmp_path, tmp_path / "wide", golden, options=["--tp", 300, 1]))
    assert page.get_numbers("#heat-scope")[-1] > 1  # ranks per band
    page.move_to(*page.find_pixel("#heat", "origin"))
    assert "origin" in page.get_text("#tooltip")
    ranks = page.get_texts(".slot[open] tr.rank th")
    assert len(ranks) < 300 and "rank 277" in ranks[-1]
    page.click(".slot[open] button")
    assert len(page.get_texts(".slot[open] tr.rank")) == 300


def test_export_writes_the_page_that_compare_wrote(fault, tmp_path):
    assert run_rankdiff("export", fault.result, "--html", tmp_path / "again.html").returncode == 0
    assert (tmp_path / "again.html").read_bytes() == fault.html.read_bytes()


@pytest.mark.parametrize(
    "options, message",
    [
        (["--html", "missing/report.html"], "missing/report.html"),
        (["--html", "result.h5"], "result.h5"),
        (["--html", "report.html", "--html-size", "0"], "--html-size"),
    ],
)
def test_invalid_html_option_fails_before_any_output(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    process = run_rankdiff("merge", DATA / "gpt_1", *options)
    assert process.returncode == 2 and message in process.stderr
    assert list(tmp_path.iterdir()) == []
