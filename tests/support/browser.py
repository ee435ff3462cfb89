import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
# This only ends a test that would hang. Loading Plotly alone can take half a minute on a crowded machine.
DEADLINE = 120_000
expect.set_options(timeout=DEADLINE)


@contextmanager
def chromium():
    """Starts Chromium. Its build without a user interface is preferred, because it takes half the CPU time."""
    path = shutil.which("chromium-headless-shell") or program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=[*QUIET, LOOPBACK_ONLY])
        yield browser
        browser.close()


def new_context(browser, **options):
    context = browser.new_context(**options)
    context.set_default_timeout(DEADLINE)
    return context


def signed_in(browser, product, path="/", url=None, **options):
    """A page open as the operator. `page.errors` collects script errors and violations of the security policy."""
    context = new_context(browser, **options)
    context.add_cookies([{"name": "whywait_session", "value": product.cookie, "url": url or product.url}])
    page = context.new_page()
    page.errors = []
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("console", lambda line: "Content Security Policy" in line.text and page.errors.append(line.text))
    page.goto((url or product.url) + path)
    return page
