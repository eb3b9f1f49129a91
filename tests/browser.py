"""A real Chromium for the tests of pages."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

PROGRAMS = ("google-chrome", "chromium", "chromium-browser", "chrome")  # as in the Makefile
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
DESKTOP = {"width": 1280, "height": 900}
PHONE = {"width": 375, "height": 740}


@contextmanager
def chromium():
    """Yield a Playwright browser. Starting one is slow, so share it through a module's fixture."""
    with sync_playwright() as playwright:
        program = next(
            filter(None, map(shutil.which, [*PROGRAMS, playwright.chromium.executable_path])), None
        )
        if program is None:
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up("needs Chromium, which `make chromium` installs")
        with playwright.chromium.launch(executable_path=program, args=FLAGS) as browser:
            yield browser


@contextmanager
def visit(browser, url, *, viewport=DESKTOP, **options):
    """Yield the page at `url`. Fails on a console error, a dialog, or a request to anywhere else."""
    problems = []
    home = url if url.startswith("file:") else "/".join(url.split("/")[:3]) + "/"

    def check_request(request):
        if not request.url.startswith((home, "data:", "blob:")):
            problems.append(f"requested {request.url}")

    with browser.new_context(viewport=viewport, **options) as context:
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("dialog", lambda dialog: (problems.append(f"dialog: {dialog.message}"), dialog.dismiss()))
        page.on("request", check_request)
        page.goto(url)
        yield page
    assert not problems, problems


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")
