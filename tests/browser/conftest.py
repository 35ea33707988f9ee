import pytest
from lab_driver import TIMEOUT_SECONDS, find_chromium
from playwright.sync_api import expect


@pytest.fixture(scope="module", autouse=True)
def _chromium(require_dependency):
    require_dependency(program=find_chromium() or "chromium")
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000 / 4)
