"""Navigation with the tree, the search, the filters, the charts and the keyboard."""

import re

import pytest

from page import DOWN, ENTER, ESCAPE, HOME, LEFT, RIGHT, UP
from reports import make_report, write_run

ORIGIN = "Module.0.module.decoder.layers.2.mlp.linear_fc2.RowParallelLinear.forward.0"


def test_opens_on_the_verdict_and_the_first_divergence(page, fault):
    page.open(fault)
    assert page.get_text("h1").split()[:2] == ["DIVERGED", "decoder.layers.2.mlp.linear_fc2"]
    assert page.get_selected_name() == ORIGIN
    target, status, golden = page.get_texts(".row[aria-selected=true] > div")
    assert "linear_fc2" in target and "2-3" in target and "origin" in status and "linear_fc2" in golden
    assert page.get_texts("#notices p") == []


def test_inconclusive_page_shows_the_reason_and_suggested_action(page, get_report):
    report = get_report("llama_cp2", "llama_1", options=("--ranks", "0"))
    page.open(report)
    assert page.get_text("h1").startswith("INCONCLUSIVE") and {0, 54} <= set(page.get_numbers("#verdict"))
    assert report.read_summary()["doubts"][0]["remedy"] in page.get_text("#verdict")


def test_drift_links_to_the_diverging_weight(page, get_report):
    page.open(get_report("fault_hf_norm_decay", "hf_adam"), 0)
    page.click("#open-drift")
    assert page.get_texts("#drift-table tbody:first-child th")[1:] == ["0", "1", "2", "3", "4"]
    assert re.search(r"\d×$", page.get_text("#drift-table tbody:last-child td.error"))
    page.click("#drift-table tbody:last-child td.error a, #drift-table tbody:last-child td.origin a")
    assert page.get_selected_row() > 0
    assert not page.is_visible("#drift") and page.get_texts("#details .tag.guessed") == []


def test_tokens_are_drawn_against_layers(page, get_report):
    page.open(get_report("fault_serve_tensor_scale", "serve_tensor_score"))
    page.click("#open-tokens")
    assert page.get_texts("#tokens-table th")[1:] == [str(position) for position in range(16)]
    assert page.get_texts("#tokens-table td.origin") and not page.get_texts(
        "#tokens-table tr:nth-child(2) td:is(.error, .origin)"
    )


def test_one_step_has_no_drift(page, fault):
    page.open(fault)
    assert not page.is_visible("#open-drift")


def test_click_selects_a_node_and_its_expander_expands_it(page, fault):
    page.open(fault)
    row = fault.find_rows(module="decoder.layers.2.mlp.linear_fc1", kind="module")[0]
    page.click(f"#node-{row} .name")
    assert page.get_selected_row() == row and page.get_texts(f"#node-{row + 1}") == []
    page.click(f"#node-{row} .expander")
    assert len(page.get_texts(f"#node-{row + 1}")) == 1


def test_arrow_keys_navigate_and_collapse_the_tree(page, fault):
    page.open(fault)
    origin = page.get_selected_row()
    page.press(RIGHT, DOWN)
    assert page.get_selected_row() == origin + 1
    page.press(LEFT, LEFT, LEFT)
    assert page.get_selected_row() == fault.read_column("nodes/parent")[origin]
    page.press(HOME)
    assert page.get_selected_row() == 0
    page.press("f")
    assert page.get_selected_row() == origin


def test_search_finds_calls_by_name_and_module(page, fault):
    page.open(fault)
    page.search("layers.1.mlp MatMu")
    page.press("/", RIGHT, "l")
    names, modules = fault.read_column("nodes/target_name"), fault.read_column("nodes/module")
    expected = [
        row for row in fault.find_rows(micro_step=0) if "matmul" in names[row] and "layers.1.mlp" in modules[row]
    ]
    assert len(page.get_texts(".row:not(.context)")) == len(expected) > 0
    page.press(ENTER)
    assert page.get_selected_row() == expected[0]
    page.press("qq", ENTER)
    assert page.get_texts(".row") == [] and page.get_text("#position") and page.get_numbers("#position") == []
    page.press(ESCAPE)
    assert page.get_texts(".row.context") == [] and len(page.get_texts(".row")) > 10


@pytest.mark.parametrize(
    "name, values",
    [
        ("origins", {"cause": "origin"}),
        ("errors", {"status": "error"}),
        ("unmatched", {"status": "unmatched"}),
        ("unjudged", {"status": "unjudged"}),
    ],
)
def test_filter_matches_the_result(page, fault, name, values):
    page.open(fault)
    page.click(f"#filter-{name}")
    expected = fault.find_rows(micro_step=0, **values)
    assert page.get_text(f"#filter-{name} .dim") == str(len(expected))
    assert page.get_numbers("#position")[-1] == len(expected)
    assert set(page.get_texts(".row:not(.context) .word")) <= {*values.values(), "origin", "inherited"}


def test_next_and_previous_cross_micro_steps_and_wrap_around(page, fault):
    page.open(fault)
    page.press("1")
    origins = fault.find_rows(cause="origin")
    assert len(origins) == 2
    page.click("#next")
    assert page.get_selected_row() == origins[1] and page.get_value("#micro_step") == "1"
    page.press("n")
    assert page.get_selected_row() == origins[0]
    page.press("p")
    assert page.get_selected_row() == origins[1]


@pytest.mark.parametrize("run, axis", [("gpt_tp2_pp2_dp2", "replica"), ("steps_tp2_sp", "step")])
def test_menus_select_the_step_and_the_replica(page, get_report, run, axis):
    report = get_report(run)
    page.open(report)
    page.select_option("#" + axis, 1)
    assert page.get_selected_row() == report.find_rows(**{axis: 1})[0]
    page.select_option("#micro_step", -1)
    assert page.get_selected_row() == report.find_rows(micro_step=-1, **{axis: 1})[0]


@pytest.mark.parametrize("chart, tip", [("#plot", ORIGIN), ("#heat", "decoder.layers.2 forward")])
def test_the_origin_in_a_chart_links_to_its_node(page, fault, chart, tip):
    page.open(fault, row=0)
    point = page.find_pixel(chart, "origin")
    page.move_to(*point)
    assert tip in page.get_text("#tooltip")
    page.click_at(*point)
    assert page.get_selected_name() == ORIGIN


def test_the_plot_has_a_module_after_its_children(page, fault):
    page.open(fault)
    origin = page.get_selected_row()
    page.focus("#plot")
    page.press(LEFT)
    assert fault.read_column("nodes/parent")[page.get_selected_row()] == origin
    page.press("+")
    assert page.is_visible("#unzoom")


def test_heat_map_selects_ranks_by_keyboard(page, get_report):
    page.open(get_report("fault_nan"))  # injected only on rank 3
    origin = page.get_selected_row()
    page.focus("#heat")
    page.press(DOWN, DOWN)
    assert "rank 2, tp 0, pp 1" in page.get_text("#tooltip") and "pass" in page.get_text("#tooltip")
    page.press(DOWN, ENTER)
    assert "rank 3" in page.get_text("#tooltip") and "origin" in page.get_text("#tooltip")
    assert page.get_selected_row() == origin
    page.press("5")
    assert "critical" in page.get_text(".row[aria-selected=true]")


def test_the_dialogs_have_shortcuts(page, fault):
    page.open(fault)
    page.press("c")
    assert page.is_visible("#coverage [data-group='unmatched:communication']")
    page.press(ESCAPE, "?")
    assert page.is_visible("#help") and not page.is_visible("#coverage")


def test_back_undoes_next_and_clicks_in_the_tree_and_the_heat_map(page, fault):
    page.open(fault)
    visited = [page.get_selected_row()]
    for jump in (
        lambda: page.click("#next"),
        lambda: page.click(".row:has(+ [aria-selected=true]) .name"),
        lambda: page.press("]"),
        lambda: page.click_at(*page.find_pixel("#heat", "origin")),
    ):
        jump()
        assert page.get_selected_row() != visited[-1]
        visited.append(page.get_selected_row())
    for row in reversed(visited[:-1]):
        page.go_back()
        assert page.get_selected_row() == row
    page.go_forward()
    assert page.get_selected_row() == visited[1]


def test_consecutive_arrow_keys_make_one_history_entry(page, fault):
    page.open(fault)
    origin = page.get_selected_row()
    page.press(UP, UP, UP)
    end = page.get_selected_row()
    page.press("n")
    page.go_back()
    assert page.get_selected_row() == end != origin
    page.go_back()
    assert page.get_selected_row() == origin


def test_the_arrows_still_move_after_a_click_on_next(page, fault):
    page.open(fault)
    page.click("#next")
    row = page.get_selected_row()
    page.press(UP)
    assert page.get_selected_row() < row
    page.press(DOWN)
    assert page.get_selected_row() == row


@pytest.mark.parametrize("kind, direction", [("module", "backward"), ("api", "forward")])
def test_another_step_or_micro_step_opens_at_the_same_call(page, get_report, kind, direction):
    report = get_report("steps_tp2_sp")

    def find_call(**location):
        return report.find_rows(module="decoder.layers.1.mlp.linear_fc1", kind=kind, direction=direction, **location)[
            -1
        ]

    page.open(report, find_call(step=0, micro_step=0))
    page.select_option("#step", 1)
    assert page.get_selected_row() == find_call(step=1, micro_step=0)
    page.select_option("#micro_step", -1)
    assert "linear_fc1" in page.get_text("#message") and "step 1" in page.get_text("#message")
    page.press("[")
    assert page.get_selected_row() == find_call(step=1, micro_step=int(page.get_value("#micro_step")))
    assert page.get_text("#message") == ""


def test_digits_typed_in_a_menu_select_an_option(page, tmp_path):
    run = write_run(tmp_path / "run", [("Net", None, 2.0)], micro_batches=14)
    report = make_report(tmp_path, run)
    page.open(report)
    page.focus("#micro_step")
    page.press("12")
    assert page.get_texts("#filters [aria-pressed=true]") == []
    assert page.get_value("#micro_step") == "12" and page.get_selected_row() == report.find_rows(micro_step=12)[0]


def test_search_matches_whole_numbers(page, tmp_path):
    numbers = [3, 30, 31, 130, 3096]
    run = write_run(tmp_path / "run", [*((f"layers.{i}.Block", "Net", 2.0) for i in numbers), ("Net", None, 2.0)])
    for path in (run / "step0/rank0").iterdir():
        path.write_text(path.read_text().replace("layers.31.Block.forward.0", "layers.31.Block.forward.3096"))
    page.open(make_report(tmp_path, run))
    for words, found in {"layers.3": [3], "30": [30], "3096": [31, 3096], "LAYERS*block": numbers, "(": []}.items():
        page.search(words)
        assert page.get_texts(".row:not(.context) .name b") == [f"layers.{i}" for i in found]


def test_search_matches_stage_local_layer_numbers_only_in_a_full_recorded_name(page, fault):
    page.open(fault)
    page.search("layers.0.mlp.MLP.forward")
    assert page.get_numbers("#position") == [1]
    page.search("Module.0.module.decoder.layers.0.mlp.MLP.forward")
    assert page.get_numbers("#position") == [2]


def test_link_to_a_missing_row_shows_a_message(page, fault):
    page.open(fault, row=999999)
    last = len(fault.read_column("nodes/parent")) - 1
    assert page.get_numbers("#message") == [999999, 0, last] and page.get_selected_name() == ORIGIN
    page.go_to(last)
    assert not page.is_visible("#message")
    page.go_to("nonsense")
    assert "#nonsense" in page.get_text("#message") and page.get_selected_row() == last


def test_a_passing_cell_of_the_heat_map_opens_no_error(page, tmp_path):
    """Rank 1 differs in both modules of layer 0, but only in the first module of layer 1."""

    def make_model(fault):
        values = {"0.a": fault, "0.b": fault, "1.a": fault, "1.b": 2.0}
        return [*((f"layers.{path}.Part", "Net", value) for path, value in values.items()), ("Net", None, fault)]

    for rank in range(4):
        write_run(tmp_path / "target", make_model(5.0 if rank == 1 else 2.0), rank)
    report = make_report(
        tmp_path, tmp_path / "target", write_run(tmp_path / "golden", make_model(2.0)), options=["--tp", 4, 1]
    )
    page.open(report)
    page.focus("#heat")
    page.press(RIGHT, ENTER)
    assert "layers.1 forward" in page.get_text("#tooltip") and "pass" in page.get_text("#tooltip")
    assert [page.get_selected_row()] == report.find_rows(module="layers.1.b", status="pass")
    page.press(LEFT, ENTER)
    assert "layers.0 forward" in page.get_text("#tooltip") and "pass" in page.get_text("#tooltip")
    assert [page.get_selected_row()] == report.find_rows(module="layers.1.b")
