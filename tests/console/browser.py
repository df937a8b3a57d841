"""Drive the Chromium on PATH."""

import shutil
from contextlib import contextmanager

from tests.support.servers import unavailable

# The shell has no window to draw, and so needs about half the CPU time.
PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser")


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    if (path := next(filter(None, map(shutil.which, PROGRAMS)), None)) is None:
        unavailable(f"needs {' or '.join(PROGRAMS)} on PATH")
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path) as browser,
    ):
        yield browser


@contextmanager
def new_page(browser, url, root="", link=None, **options):
    """A page that says yes to every prompt, and fails on a script error or a request elsewhere."""
    complaints = []
    with browser.new_context(base_url=url, timezone_id="Europe/Berlin", **options) as context:
        context.set_default_timeout(60_000)
        context.on("dialog", lambda dialog: dialog.accept())
        context.on("weberror", lambda error: complaints.append(error.error))
        context.on("request", lambda sent: sent.url.startswith(url) or complaints.append(sent.url))
        context.on("console", lambda line: "Security" in line.text and complaints.append(line.text))
        page = context.new_page()
        # The first visit reloads, once the script has told the server the zone.
        page.goto(link or f"{root}/api/", wait_until="commit")
        page.get_by_role("button", name="Time zone: Europe/Berlin").wait_for()
        yield page
    assert complaints == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()
