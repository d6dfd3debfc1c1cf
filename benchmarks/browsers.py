"""Starts the machine's own Chromium or Firefox without a window, for the page's tests and timings.

It needs `pip install selenium`, and on the PATH either `chromium` and `chromedriver`, or
`firefox-esr` and `geckodriver`. Selenium is told where those are, so it downloads nothing.
"""

import contextlib
import shutil
from collections.abc import Iterator

from selenium import webdriver
from selenium.webdriver.remote.webdriver import WebDriver

LAPTOP = 1280, 720


@contextlib.contextmanager
def opened(browser: str, is_dark: bool = False) -> Iterator[WebDriver]:
    """`browser` is `chromium` or `firefox`."""
    with _chromium(is_dark) if browser == "chromium" else _firefox(is_dark) as driver:
        resize(driver, *LAPTOP)
        yield driver


def resize(driver: WebDriver, width: int, height: int) -> None:
    viewport = {"width": width, "height": height}
    driver.browsing_context.set_viewport(context=driver.current_window_handle, viewport=viewport)


def _chromium(is_dark: bool) -> WebDriver:
    options = webdriver.ChromeOptions()
    options.binary_location, options.enable_bidi = _program("chromium"), True
    # Chromium does not start its sandbox as root, which CI is. It is given no host to reach.
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-lcd-text"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--force-dark-mode"] * is_dark]
    for flag in flags:
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver")))


def _firefox(is_dark: bool) -> WebDriver:
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = _program("firefox-esr"), True
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)
    options.set_preference("layout.css.prefers-color-scheme.content-override", int(not is_dark))
    return webdriver.Firefox(options, webdriver.FirefoxService(_program("geckodriver")))


def _program(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise FileNotFoundError(f"the page's tests and timings need {name} on the PATH")
    return path
