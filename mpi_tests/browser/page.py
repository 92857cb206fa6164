"""A page object that operates the report with the keyboard and the pointer."""

import itertools
import re

ENTER, ESCAPE, CONTROL, HOME, LEFT, UP, RIGHT, DOWN = "\ue007\ue00c\ue009\ue011\ue012\ue013\ue014\ue015"
DESKTOP, PHONE = (1100, 700), (375, 700)

# Waits for one frame first, because the hashchange event of a link is dispatched in a separate task.
WAIT_UNTIL_IDLE = """async () => {
  const isIdle = () => document.body.getAttribute("aria-busy") === "false" || document.body.dataset.state === "failed";
  await new Promise(requestAnimationFrame);
  do await new Promise(setTimeout); while (!isIdle());
}"""


class Page:
    load_counter = itertools.count()

    def __init__(self, browser):
        self.browser, self.run = browser, browser.run

    def load(self, path, row=None, size=DESKTOP):
        if self.run("() => [innerWidth, innerHeight]") != list(size):
            self.resize(*size)
        # A unique query string forces a full page load, even if only the fragment differs from the previous URL.
        url = f"{path.as_uri()}?{next(self.load_counter)}" + ("" if row is None else f"#{row}")
        self.browser.send_to_tab("browsingContext.navigate", url=url, wait="complete")
        self.run(WAIT_UNTIL_IDLE)

    def open(self, report, row=None, size=DESKTOP):
        self.load(report.html, row, size)
        assert self.run("() => document.body.dataset.state") == "ready", self.get_text("#failure")

    def reload(self):
        self.browser.send_to_tab("browsingContext.reload", wait="complete")
        self.run(WAIT_UNTIL_IDLE)

    def resize(self, width, height):
        self.browser.send_to_tab("browsingContext.setViewport", viewport={"width": width, "height": height})

    def navigate(self, script, *arguments):
        """Runs a JavaScript function that changes the URL's fragment, and waits until the page has handled it."""
        self.run(
            f"""async (...values) => {{
          const changed = new Promise((done) => addEventListener("hashchange", done, {{once: true}}));
          ({script})(...values);
          await changed;
          await ({WAIT_UNTIL_IDLE})();
        }}""",
            *arguments,
        )

    def go_to(self, row):
        if self.run("() => location.hash") != f"#{row}":
            self.navigate("(row) => (location.hash = row)", row)

    def go_back(self):
        self.navigate("() => history.back()")

    def go_forward(self):
        self.navigate("() => history.forward()")

    def wait_until(self, condition):
        """Polls until the JavaScript expression `condition` is true."""
        self.run(f"async () => {{ while (!({condition})) await new Promise((done) => setTimeout(done, 5)); }}")

    def get_texts(self, selector):
        return self.run(
            "(selector) => [...document.querySelectorAll(selector)].map((element) => element.innerText)", selector
        )

    def get_text(self, selector):
        return self.get_texts(selector)[0]

    def get_numbers(self, selector):
        """Returns the integers in an element's text, so that a test does not depend on the wording."""
        return [int(number.replace(",", "")) for number in re.findall(r"\d+(?:,\d{3})*", self.get_text(selector))]

    def get_value(self, selector):
        return self.run("(selector) => document.querySelector(selector).value", selector)

    def is_visible(self, selector):
        return self.run(
            "(selector) => document.querySelector(selector).checkVisibility({visibilityProperty: true})", selector
        )

    def click_count(self, group):
        """Clicks the count in the Coverage dialog that links to the node group with this id."""
        self.click(f"#coverage [data-group='{group}']")

    def get_selected_row(self):
        return int(self.get_text("#details .heading .dim").lstrip("#"))

    def get_selected_name(self):
        return self.get_text("#details h2")

    def perform_actions(self, source, actions):
        self.browser.send_to_tab("input.performActions", actions=[{"type": source, "id": source, "actions": actions}])
        self.run(WAIT_UNTIL_IDLE)

    def press(self, *keys):
        self.perform_actions(
            "key", [{"type": kind, "value": key} for key in "".join(keys) for kind in ("keyDown", "keyUp")]
        )

    def press_with(self, modifier, key):
        key_events = [("keyDown", modifier), ("keyDown", key), ("keyUp", key), ("keyUp", modifier)]
        self.perform_actions("key", [{"type": kind, "value": value} for kind, value in key_events])

    def search(self, text):
        """Sets the whole text at once, because typing would render the page once per key."""
        self.run(
            """(value) => Object.assign(document.getElementById("search"), {value})
          .dispatchEvent(new Event("input"))""",
            text,
        )

    def focus(self, selector):
        self.run("(selector) => document.querySelector(selector).focus()", selector)

    def select_option(self, selector, value):
        self.run(
            """(selector, value) => {
          const menu = Object.assign(document.querySelector(selector), {value});
          if (menu.value !== value) throw new Error(`${selector} has no ${value}`);
          menu.dispatchEvent(new Event("change"));
        }""",
            selector,
            str(value),
        )
        self.run(WAIT_UNTIL_IDLE)

    def move_to(self, x, y, then=()):
        self.perform_actions("pointer", [{"type": "pointerMove", "x": round(x), "y": round(y)}, *then])

    def click_at(self, x, y):
        self.move_to(x, y, [{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}])

    def click(self, selector, text=""):
        """Clicks the first element that matches `selector` and contains `text`."""
        self.click_at(
            *self.run(
                """(selector, text) => {
          const element = [...document.querySelectorAll(selector)].find((node) => node.innerText.includes(text));
          if (element.closest("#details, dialog")) element.scrollIntoView({block: "center"});
          const box = element.getClientRects()[0];
          return [box.left + box.width / 2, box.top + box.height / 2];
        }""",
                selector,
                text,
            )
        )

    def find_pixel(self, canvas, color):
        """Returns viewport coordinates inside the first shape on `canvas` that has the theme color `color`."""
        return self.run(
            """(selector, color) => {
          const canvas = document.querySelector(selector), frame = canvas.getBoundingClientRect();
          const expected = parseInt(getComputedStyle(canvas).getPropertyValue(color).trim().slice(1), 16);
          const image = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
          const bytes = new DataView(image.data.buffer);
          let pixel = 0;
          while (bytes.getUint32(4 * pixel) !== expected * 256 + 255) ++pixel;
          return [frame.left + (pixel % canvas.width) + 2, frame.top + Math.floor(pixel / canvas.width) + 2];
        }""",
            canvas,
            "--" + color,
        )
