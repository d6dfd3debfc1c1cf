"""Opens the page in the machine's Chromium or Firefox. To remake the picture in docs/page.md:

python -m tests.peers.browser
"""

import re
import tempfile
from pathlib import Path

from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from benchmarks.browsers import LAPTOP, opened, resize
from tests.cli.running import run
from tests.support import CAPTURES, ROOT

# It runs before the page's own script, and notes all that goes wrong.
_WATCH = """() => {
    window.troubles = [];
    addEventListener("error", (event) => troubles.push(`${event.message} ${event.error?.stack}`));
    addEventListener("securitypolicyviolation", (event) => troubles.push(event.violatedDirective));
}"""


class Tab:
    """A browser's one tab. Elements are chosen by a CSS selector, and then by a pattern."""

    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script
        driver.script.pin(_WATCH)

    def troubles(self):
        """Return the script's errors, and whatever else the page loaded or tried to load."""
        loads = "performance.getEntriesByType('resource').map(({ name }) => name)"
        return self.run(f"return [...troubles, ...{loads}]")

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])]"
        script += ".filter((n) => n.checkVisibility()).map((n) => n.innerText ?? n.textContent)"
        return self.run(script, selector)

    def text(self, selector):
        return "\n".join(self.texts(selector))

    def find(self, selector, pattern=""):
        nodes = self.driver.find_elements(By.CSS_SELECTOR, selector)
        texts = self.run("return arguments[0].map((node) => node.textContent)", nodes)
        found = [node for node, text in zip(nodes, texts, strict=True) if re.search(pattern, text)]
        assert found, f"no {selector} has {pattern!r}: {texts}"
        return found[0]

    def box(self, node):
        """Return where an element is in the window."""
        return self.run("return arguments[0].getBoundingClientRect().toJSON()", node)

    def actions(self):
        return ActionChains(self.driver, duration=0)

    def pointing(self, node, across=0.5, down=0.5):
        """Return actions that start by moving the pointer to a share of an element's size."""
        self.run("arguments[0].scrollIntoView({ block: 'nearest' })", node)
        box, actions = self.box(node), self.actions()
        x, y = box["x"] + box["width"] * across, box["y"] + box["height"] * down
        actions.w3c_actions.pointer_action.move_to_location(round(x), round(y))
        return actions

    def click(self, selector, pattern=""):
        self.pointing(self.find(selector, pattern)).click().perform()

    def press(self, *keys):
        self.actions().send_keys(*keys).perform()

    def search(self, query):
        """Paste a query, and return the ids found."""
        script = "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))"
        self.run(script, self.find("#search"), query)
        return self.column("Id")

    def column(self, title):
        position = self.texts("th").index(title)
        return self.texts(f"td:nth-child({position + 1})")

    def in_view(self):
        return [float(number) for number in re.findall(r"[\d.]+", self.text("#range"))]

    def wait_until(self, condition):
        WebDriverWait(self.driver, 60, poll_frequency=0.05).until(lambda _: condition())


def page_of(capture, folder):
    path = Path(folder) / f"{capture.name}.html"
    result = run("inspect", "--html", path, capture)
    assert result.status in (0, 1), result.err
    return path.as_uri()


if __name__ == "__main__":
    with opened("chromium") as driver, tempfile.TemporaryDirectory() as scratch:
        tab = Tab(driver)
        driver.get(page_of(CAPTURES / "stock_engine.pcap", scratch))
        resize(driver, LAPTOP[0], round(tab.box(tab.find("table"))["bottom"]) + 41)
        driver.save_screenshot(ROOT / "docs/page.png")
