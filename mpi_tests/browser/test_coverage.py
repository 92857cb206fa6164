"""Each count states its scope, and links to its nodes."""

import re

import pytest

from reports import Report, run_rankdiff

# Clicks each count in the Coverage dialog, and sums the matches of all micro-steps. The result is keyed by group id.
COUNT_MATCHES = """async () => {
  const waitUntilIdle = async () => {
    do await new Promise(setTimeout); while (document.body.getAttribute("aria-busy") !== "false");
  };
  document.getElementById("charts").hidden = document.querySelector("main").hidden = true; // to save time
  const menu = document.getElementById("micro_step"), found = {};
  for (const link of document.querySelectorAll("#coverage .link")) {
    link.click();
    await waitUntilIdle();
    const first = Number(location.hash.slice(1));
    let count = 0;
    for (const { value } of [...menu.options]) {
      menu.value = value;
      menu.dispatchEvent(new Event("change"));
      await waitUntilIdle();
      count += Number(document.getElementById("position").innerText.match(/[\\d,]+/g).pop().replace(",", ""));
    }
    found[link.dataset.group] = { first, count, label: parseInt(link.textContent.replace(",", "")) };
  }
  return found;
}"""


def test_every_count_links_to_its_nodes(page, get_report):
    report = get_report("fault_gelu_tanh", "twin_gpt2")
    page.open(report)
    found = page.run(COUNT_MATCHES)
    assert all(entry["count"] > 0 for entry in found.values()), found
    node_groups = [entry for group, entry in found.items() if re.match("unjudged|unmatched|guessed|origin", group)]
    assert len(node_groups) >= 8 and all(entry["label"] == entry["count"] for entry in node_groups)

    def assert_group(group, rows):
        assert (found[group]["first"], found[group]["count"]) == (min(rows), len(set(rows)))

    slots = list(zip(*(report.read_column("slots/" + name) for name in ("node", "reason", "section", "status"))))
    assert_group("unjudged:contained", report.find_rows(status="unjudged", reason="contained"))
    assert_group("suppressed:contained", [slot[0] for slot in slots if slot[1] == "contained"])
    assert_group("unmatched:communication", report.find_rows(absence="communication"))
    judged = [slot[0] for slot in slots if slot[2] == "gradient" and not slot[3].startswith("un")]
    assert_group("judged:gradients", judged)
    page.press("c")
    for line in page.get_texts("#coverage li:not(:has(a, .link))"):
        assert not re.match(r"[\d,]+ ", line)


@pytest.mark.parametrize(
    "runs, group",
    [
        (("hf_llama_fsdp1", "hf_llama"), "judged:gradients"),
        (("l1_tp2", "gpt_1"), "judged:outputs"),
        (("stack_fused", "stack_1"), "not_judged:module_slots"),
    ],
)
def test_coverage_counts_link_to_flat_buffers_the_loss_and_fused_modules(page, get_report, runs, group):
    page.open(get_report(*runs))
    page.press("c")
    page.click_count(group)
    assert page.get_text("#message") == "" and page.get_texts(".row[aria-selected=true]:not(.context)")


def test_a_click_on_a_count_filters_until_it_is_cleared(page, fault):
    page.open(fault)
    page.click("#open-coverage")
    page.click_count("unmatched:communication")
    rows = fault.find_rows(absence="communication")
    assert not page.is_visible("#coverage") and page.get_selected_row() == rows[0] and page.is_visible("#group")
    page.press("p")
    assert page.get_selected_row() == rows[-1]
    page.click("#group")
    assert not page.is_visible("#group") and page.get_texts(".row.context") == []
    page.click("#runs [data-group=unjudged]")
    assert page.get_selected_row() == fault.find_rows(status="unjudged")[0]
    assert page.get_texts("#filter-unjudged[aria-pressed=true]")


def test_count_of_uncompared_gradients_links_to_them(page, get_report):
    report = get_report("llama_cp2", "llama_1", options=("--ranks", "0"))
    page.open(report)
    page.press("c")
    assert page.get_numbers("[data-group='not_judged:gradients']") == [54]
    page.click_count("not_judged:gradients")
    assert page.is_visible("#group")
    assert report.read_column("nodes/kind")[page.get_selected_row()] == "gradient"


def test_counts_show_their_steps_and_the_total_number_of_origins(page, fault):
    page.open(fault)
    assert page.get_numbers("#runs .counts > .dim") == [0]
    assert page.get_numbers("#verdict [data-group=origin]") == [2]
    page.press("c")
    assert page.get_numbers("#coverage .note") == [0]
    assert page.get_numbers("#coverage p:has([data-group=origin])")[:2] == [1, 2]  # listed, total


def test_count_of_omitted_nodes_shows_a_message(page, get_report, tmp_path):
    report, short = get_report("hf_adam", "hf_adam"), Report(tmp_path)
    assert run_rankdiff("export", report.result, "--html", short.html, "--html-size", 0.01).returncode == 0
    page.open(short)
    page.press("c")
    page.click_count("judged:optimizer_calls")
    assert "--html-size" in page.get_text("#message")
