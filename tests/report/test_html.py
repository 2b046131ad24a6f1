import shutil

import pytest
from support import QDQ_MODEL, SAMPLES, parse

import qdqsel


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def visit(browser):
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
    yield lambda path: page.goto(path.as_uri()) and page
    assert not problems


def test_the_audit_page(visit, tmp_path):
    qdqsel.audit(QDQ_MODEL, data=SAMPLES, html=tmp_path / "a.html")
    page = visit(tmp_path / "a.html")
    assert page.inner_text("h1").startswith("The stock provider gives wrong answers")
    assert [page.locator(f".strip >> nth={n} >> .cpu").count() for n in (0, 1)] == [1, 0]
    assert page.locator(".chart circle.wrong").count() == 1
    page.fill("#filter", "GRU wrong")
    assert page.locator("#rows td:first-child").all_inner_texts() == ["gru"]


def test_the_sweep_page(visit, tmp_path):
    qdqsel.sweep(out=tmp_path, k="celu-u8")
    page = visit(tmp_path / "report.html")
    assert page.inner_text("h1") == "2 of 2 cases pass on the emulator."
    assert page.locator(".chart circle").count() == page.locator("#rows tr").count() == 2


def test_names_stay_text_and_10000_nodes_draw_one_page_of_rows(visit, tmp_path):
    nodes = " ".join(f"v{n + 1} = {('Abs', 'Softsign')[n % 2]}(v{n})" for n in range(10_000))
    model, name = (
        parse(f"g (float[2] v0) => (float[2] v10000) {{ {nodes} }}"),
        '</script></title><img src=x onerror="boom()">',
    )
    model.graph.node[9_999].name = name
    qdqsel.audit(model, static=True, html=tmp_path / "a.html")
    page = visit(tmp_path / "a.html")
    assert page.locator("#rows tr").count() == 200
    page.fill("#filter", "boom")
    assert page.locator("#rows td:first-child").all_inner_texts() == [name]
    assert page.locator("img").count() == 0
