import functools

import pytest

import browsers
from page import Page
from reports import make_report


@pytest.fixture(scope="session", params=["chromium", "firefox"])
def browser(request, tmp_path_factory):
    with getattr(browsers, f"start_{request.param}")(tmp_path_factory.mktemp(request.param)) as session:
        yield session


@pytest.fixture
def page(browser):
    """Fails the test if the page threw an exception or violated its Content-Security-Policy."""
    browser.errors.clear()
    yield Page(browser)
    assert browser.errors == []


@pytest.fixture(scope="session")
def get_report(tmp_path_factory):
    """Returns a function that creates reports, cached across all tests and both browsers."""
    return functools.cache(
        lambda *runs, options=(): make_report(tmp_path_factory.mktemp("report"), *runs, options=options)
    )


@pytest.fixture(scope="session")
def fault(get_report):
    """A run without the all-reduce of layer 2's linear_fc2. Ranks 2 and 3 have that layer."""
    return get_report("fault_no_allreduce", "gpt_1")
