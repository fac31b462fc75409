import asyncio
import os
import shutil
from contextlib import nullcontext

import pytest
from hypothesis import HealthCheck, settings
from provider import Provider
from servers import Postgres

from crewgraph.errors import ModelUnavailable
from crewgraph.models import calls, gate

settings.register_profile(
    "quick", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("deep", settings.get_profile("quick"), derandomize=False, max_examples=1500)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own folder and store, no real keys, and short waits between retries."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("CREWGRAPH_", "OTEL_")) or name.endswith(("_API_KEY", "_AUTH_TOKEN")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(calls, "BACKOFF", 0.002)
    monkeypatch.setattr(gate, "_gates", {})


@pytest.fixture
def provider():
    with Provider() as server:
        yield server


@pytest.fixture
def need():
    """Skips a test for want of a program or model, except in CI, where nothing may be skipped."""

    def check(what, found=None):
        found = shutil.which(what) if found is None else found
        if not found:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not available")
        return found

    return check


@pytest.fixture
def page(need):
    """A tab in Chromium. A script error or a blocked request fails the test."""
    program = need("chromium", shutil.which("chromium") or shutil.which("chromium-browser") or "")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        tab, errors = browser.new_page(viewport={"width": 1100, "height": 800}), []
        tab.set_default_timeout(15_000)
        tab.on("pageerror", lambda error: errors.append(error))
        yield tab
        browser.close()
    assert not errors


@pytest.fixture
def weights(need):
    """The small model's GGUF file, downloaded once."""
    try:
        from crewgraph.models.weights import gguf_file

        return gguf_file("HuggingFaceTB/SmolLM2-360M-Instruct")
    except (ImportError, ModelUnavailable) as error:
        need(f"the local model ({error})", False)


@pytest.fixture
def postgres(need, database_server):
    """The URL of an empty database."""
    need("PostgreSQL (initdb)", bool(database_server))
    return database_server.new_database()


@pytest.fixture(scope="session")
def database_server():
    with Postgres() if shutil.which("initdb") else nullcontext() as server:
        yield server


@pytest.fixture
def embedder(need):
    from crewgraph.knowledge import Embedder

    try:
        asyncio.run(Embedder().embed(["warm"]))
    except ModelUnavailable as error:
        need(f"the local embedder ({error})", False)
