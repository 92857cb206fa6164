"""The mapping that the page generates for manually paired modules works with `compare --layer-mapping`."""

import pytest

from page import CONTROL, ENTER
from reports import make_report, write_run


def make_model(block, inner, head, wrapper=""):
    """The modules have no weights, constant values and distinct classes, so that `compare` cannot guess any pair."""
    net = wrapper + "Net"
    modules = []
    for i in range(2):
        outer = f"{wrapper}{block}.{i}.Block"
        modules += [(f"{wrapper}{block}.{i}.{name}", outer, 2.0 + k) for k, name in enumerate(inner)]
        modules.append((outer, net, 4.0))
    return modules + [(wrapper + head, net, 5.0), (net, None, 5.0)]


def pair_modules(page, report, target, golden):
    page.go_to(report.find_rows(module=target, status="unmatched")[0])
    page.select_option("#counterpart", report.find_rows(module=golden, status="unmatched")[0])
    page.click(".controls button")


def compare_again(page, directory, runs):
    (directory / "mapping.yaml").write_text(page.get_text("#mapping"))
    return make_report(directory, *runs, options=["--layer-mapping", directory / "mapping.yaml"])


def get_counterpart(report, module):
    row = report.find_rows(module=module, kind="module")[0]
    return report.read_column("nodes/golden_name")[row], report.read_column("nodes/basis")[row]


@pytest.mark.parametrize("golden_block, wrapper", [("blocks", ""), ("layers", "module.")])
def test_the_copied_mapping_pairs_the_modules(page, tmp_path, golden_block, wrapper):
    runs = [
        write_run(tmp_path / "target", make_model("blocks", ["act.Swish", "no: #1.Drop"], "head.Head")),
        write_run(
            tmp_path / "golden",
            make_model(golden_block, ["gate.fn.SiLU", "null.Dropout"], "out.Out", wrapper),
            by_keyword=True,
        ),
    ]
    pairs = {"blocks.1.act": f"{golden_block}.1.gate.fn", "blocks.1.no: #1": f"{golden_block}.1.null", "head": "out"}
    report = make_report(tmp_path, *runs)
    page.open(report)
    for target, golden in pairs.items():
        pair_modules(page, report, target, golden)
        assert f"⇄ {golden}" in page.get_text(".row[aria-selected=true]")
    displayed = page.get_text("#mapping")
    page.click("#mapping + .controls button")
    page.wait_until("document.querySelector('#mapping + .controls button').innerText !== 'Copy'")
    page.focus("#search")
    page.press_with(CONTROL, "v")
    assert page.get_value("#search").split() == displayed.split()

    mapped = compare_again(page, tmp_path, runs)
    for target, golden in pairs.items():
        [row] = mapped.find_rows(module=target, status="pass")
        assert mapped.read_column("nodes/golden_name")[row].startswith(f"Module.{wrapper}{golden}.")


def test_pairing_works_from_the_golden_side_and_can_be_undone(page, tmp_path):
    runs = [
        write_run(tmp_path / "target", make_model("blocks", ["act.Swish"], "head.Head")),
        write_run(tmp_path / "golden", make_model("blocks", ["fn.SiLU"], "out.Out"), by_keyword=True),
    ]
    report = make_report(tmp_path, *runs)
    page.open(report, row=report.find_rows(module="blocks.0.fn")[0])
    assert page.get_texts("#counterpart option") == ["blocks.0.act (Swish)"]
    page.click(".controls button")
    assert page.get_text("#mapping") == "Block:\n  act: fn\n"
    page.press(ENTER)
    assert page.get_texts("#mapping") == []


def test_a_second_pair_of_one_name_keeps_the_first(page, tmp_path):
    runs = [
        write_run(tmp_path / "target", make_model("blocks", ["act.Swish"], "head.Head")),
        write_run(tmp_path / "golden", make_model("blocks", ["fn.SiLU", "other.Tanh"], "out.Out"), by_keyword=True),
    ]
    report = make_report(tmp_path, *runs)
    page.open(report)
    pair_modules(page, report, "blocks.0.act", "blocks.0.fn")
    pair_modules(page, report, "blocks.1.act", "blocks.1.other")
    assert page.get_texts("#mapping ~ .note")
    mapped = compare_again(page, tmp_path, runs)
    assert get_counterpart(mapped, "blocks.0.act") == ("Module.blocks.0.fn.SiLU.forward.{}", "mapping")
    assert get_counterpart(mapped, "blocks.1.act") == ("Module.blocks.1.other.Tanh.forward.{}", "mapping")


def test_guessed_pairs_are_marked_and_exported(page, get_report, tmp_path):
    runs = "twin_llama", "llama_1"
    report, module = get_report(*runs), "model.layers.1.self_attn.o_proj"
    bases, micro_steps = report.read_column("nodes/basis"), report.read_column("nodes/micro_step")
    page.open(report, report.find_rows(module=module, kind="module")[0])
    assert "≈" in page.get_text(".row[aria-selected=true]") and page.get_texts("#details .tag.guessed")
    guesses = sum(
        basis not in ("", "name", "mapping") and micro_step == 0 for basis, micro_step in zip(bases, micro_steps)
    )
    assert page.get_text("#filter-guessed .dim") == str(guesses)
    page.click("#with-guesses")
    mapped = compare_again(page, tmp_path, runs)
    assert get_counterpart(mapped, module) == (get_counterpart(report, module)[0], "mapping")
    assert mapped.read_summary()["verdict"] == "same" and mapped.read_summary()["unused_rules"] == []
    page.open(mapped, mapped.find_rows(module=module, kind="module")[0])
    assert "≈" not in page.get_text(".row[aria-selected=true]") and page.get_texts("#counterpart") == []


def test_a_guess_can_be_corrected_in_every_layer(page, tmp_path):
    runs = [
        write_run(tmp_path / "target", make_model("blocks", ["a.Gate", "b.Gate"], "head.Head")),
        write_run(tmp_path / "golden", make_model("blocks", ["x.Gate", "y.Gate"], "out.Head")),
    ]
    report = make_report(tmp_path, *runs)
    name, basis = get_counterpart(report, "blocks.0.a")
    assert ".x." in name and basis not in ("name", "mapping")
    page.open(report, report.find_rows(module="blocks.0.a")[0])
    assert page.get_texts("#counterpart option") == ["blocks.0.y (Gate)"]
    page.click(".controls button")
    assert "⇄ blocks.0.y" in page.get_text(".row[aria-selected=true]")
    page.click("#with-guesses")
    assert page.get_text("#mapping") == "Block:\n  a: y\nTopLayer:\n  head: out\n"
    mapped = compare_again(page, tmp_path, runs)
    assert get_counterpart(mapped, "blocks.1.a") == ("Module.blocks.1.y.Gate.forward.{}", "mapping")
