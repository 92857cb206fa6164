"""The page layout at different widths, and the theme."""

import pytest

from page import PHONE

# Returns the numbers and rank lists that are wrapped across lines.
FIND_WRAPPED_NUMBERS = r"""() => {
  const wrapped = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  for (let text; (text = walker.nextNode()); ) {
    if (text.parentElement.closest("script, .stack")) continue;
    for (const match of text.data.matchAll(/(?<![\w.-])(ranks? )?-?\d+((e[-+]?|[-.,])\d+)*/g)) {
      const range = new Range();
      range.setStart(text, match.index);
      range.setEnd(text, match.index + match[0].length);
      const boxes = [...range.getClientRects()].filter((box) => box.width > 0);
      if (boxes.some((box) => box.top > boxes[0].top + 4)) wrapped.push(match[0]);
    }
  }
  return wrapped;
}"""


@pytest.mark.parametrize("runs", [("fault_no_allreduce", "gpt_1"), ("fault_serve_tensor_scale", "serve_tensor_score")])
def test_numbers_and_ranks_stay_on_one_line(page, get_report, runs):
    page.open(get_report(*runs))
    page.press("c")
    assert (
        page.run(f"""() => {{
      const wrapped = new Set();
      for (let width = 280; width < 620; width += 13) {{
        for (const box of document.querySelectorAll("#verdict, #runs, #details, #coverage"))
          Object.assign(box.style, {{ width: `${{width}}px`, flex: "none" }});
        for (const number of ({FIND_WRAPPED_NUMBERS})()) wrapped.add(number);
      }}
      return [...wrapped];
    }}""")
        == []
    )


def test_module_names_are_readable_on_a_phone(page, fault):
    page.open(fault, size=PHONE)
    unclipped_names = page.run("""() => [...document.querySelectorAll(".row .name b")].filter((name) =>
      name.checkVisibility() && name.getBoundingClientRect().right <= name.parentElement.getBoundingClientRect().right
        - (name.parentElement.scrollWidth > name.parentElement.clientWidth ? 12 : 0)).map((name) => name.innerText)""")
    assert {"linear_fc1", "linear_fc2"} <= set(unclipped_names)
    assert page.run("() => document.documentElement.scrollWidth <= innerWidth")


def test_the_theme_persists_across_reloads(page, fault):
    def get_background_color():
        return page.run("() => getComputedStyle(document.body).backgroundColor")

    page.open(fault)
    system = get_background_color()
    page.press("t")
    chosen = get_background_color()
    page.reload()
    assert get_background_color() == chosen != system
    page.click("#theme")
    assert get_background_color() == system and page.run("() => localStorage.length") == 0
