"""The dashboard in headless Chromium, against real workers."""

import json
import re
import shutil
import socket
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support.dashboards import Hold, operator_dashboard, request
from support.doc_blocks import ROOT
from support.harness import W0, W1, Fleet, describe, eventually
from test_notebooks import kernel, outputs  # noqa: F401

import farside as far

pytestmark = pytest.mark.timeout(180)
expect.set_options(timeout=30_000)

MARKUP = "</script><img src=x onerror=window.ran=1><!--"


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """However slow the machine, a page is sent its last message."""
    monkeypatch.setattr("farside.insight.dashboard.serving._CLOSE_SECONDS", 30)


@pytest.fixture(scope="module")
def browser(sealed):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Chromium is not on the PATH; .ci/install-programs installs it"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """No script of it may fail, nothing may break its policy, and it may ask only for itself and its events."""
    page, complaints, asked = browser.new_page(viewport={"width": 1400, "height": 900}), [], []
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: "Failed to load resource" in message.text or complaints.append(message.text))
    page.on("request", lambda request: asked.append(urlsplit(request.url)))
    yield page
    page.close()
    assert not complaints
    assert {(url.hostname, url.path) for url in asked if url.scheme != "file"} <= {
        ("127.0.0.1", "/"),
        ("127.0.0.1", "/events"),
    }


def visit(page, url):
    page.goto(url)
    expect(page.get_by_role("status")).to_contain_text("Live")
    expect(page.locator("#workers")).not_to_contain_text("asking")


def row(page, worker):
    return page.locator("#workers tr").filter(has=page.get_by_role("button", name=worker, exact=True))


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_cluster_that_is_idle_and_then_works(page, fleet, gate):
    context, held = fleet.connect(*fleet.workers(2, "--memory-limit", "64MiB")), Hold(gate())
    visit(page, context.dashboard().url)
    expect(page.locator("#tiles")).to_contain_text("2 of 2 up")
    expect(page.locator("#running li")).to_have_text(["worker 0idle", "worker 1idle"])
    expect(page.locator("#pairs")).to_have_text("No worker has sent to another.")
    expect(page.locator("#alerts")).to_be_empty()

    x = far.asarray(np.ones(1 << 20), device=W0)
    y = x.to_device(W1)
    z = held(y) + 1
    running = page.locator("#running li").nth(1)
    expect(running).to_contain_text(
        re.compile(r"worker 1test.gate\d.* s.*test_dashboard_page.py:\d+z = held\(y\) \+ 1")
    )
    expect(row(page, "worker 0")).to_contain_text("8 MiB of 64 MiB")
    expect(row(page, "worker 1").locator("td").nth(2)).to_have_text("2")
    expect(page.locator("#pairs tbody td")).to_have_text(["·", "8 MiB", "0 B", "·"])
    expect(page.locator("[data-cost=Time]")).to_contain_text("z = held(y) + 1")
    expect(page.locator("[data-cost=Memory]")).to_contain_text("x = far.asarray(np.ones(1 << 20), device=W0)8 MiB")
    expect(page.locator("[data-cost=Movement]")).to_contain_text("y = x.to_device(W1)8 MiBbetween workers")

    timeline = page.locator("#timeline")
    box = timeline.bounding_box()
    timeline.hover(position={"x": box["width"] - 6, "y": (box["height"] - 20) * 5 / 6})
    expect(page.locator("#readout")).to_contain_text("test.gate on worker 1")

    held.open()
    z.wait()
    expect(running).to_have_text("worker 1idle")
    large = far.ones(50 << 17, device=W0)
    expect(page.locator("#tiles")).to_contain_text("Nearly full: worker 0")
    del large
    expect(page.locator("#tiles")).not_to_contain_text("Nearly full")
    context.close()
    expect(page.get_by_role("status")).to_contain_text("Closed")
    expect(page.locator("[data-cost=Time]")).to_contain_text("z = held(y) + 1")


def test_an_error_shows_as_text_and_is_saved_in_one_file(page, fleet, gate, tmp_path):
    context, held = fleet.connect(fleet.worker()), Hold(gate(), fail=MARKUP)
    url = context.dashboard().url
    visit(page, url)
    x = held(far.ones(3, device=W0))  # <b>bold</b>
    exec(compile("for _ in range(3): x = x * 2", "<i>file", "exec"), {"x": x})
    held.open()

    def shows_the_error():
        for text in ("test.gate failed on worker 0", MARKUP, "# <b>bold</b>", "3 ops discarded", "<i>file:1"):
            expect(page.locator("#alerts")).to_contain_text(text)
        assert page.locator("img, #alerts i, code b").count() == 0 and page.evaluate("window.ran") is None

    shows_the_error()
    expect(page.locator("#running")).to_contain_text("halted by an error")
    with page.expect_download() as download:
        page.get_by_role("button", name="Save").click()
    download.value.save_as(saved := tmp_path / "saved.html")
    far.clear_error()
    expect(page.locator("#alerts")).to_be_empty()

    context.close()
    assert urlsplit(url).query.removeprefix("key=") not in saved.read_text()
    page.goto(saved.as_uri())
    expect(page.get_by_role("status")).to_contain_text("Saved")
    shows_the_error()
    page.get_by_role("button", name="worker 0", exact=True).click()
    expect(page.locator("#tiles")).to_contain_text("Memory · worker 0")


def test_a_worker_that_is_lost_and_comes_back(page, fleet, gate):
    first, second = fleet.workers(2)
    context, held = fleet.connect(first, second), Hold(gate())
    x = far.ones(3, device=W1)
    x.wait()
    visit(page, context.dashboard().url)
    held(x)
    held.wait_until_entered()
    second.kill()
    for text in ("worker 1 is down", second.address, "connection refused", "1 op of unknown fate", "held(x)"):
        expect(page.locator("#alerts")).to_contain_text(text)
    expect(page.locator("#tiles")).to_contain_text("1 of 2 up")
    expect(page.locator("#workers tbody tr").first).to_contain_text(re.compile("worker 1.*down.*connection refused"))
    expect(page).to_have_title(re.compile("^✕"))
    far.clear_error()
    second.restart()
    expect(page.locator("#alerts")).to_be_empty()
    expect(page.locator("#tiles")).to_contain_text("2 of 2 up")


def test_the_keyboard_reaches_everything_and_keeps_its_place(page, fleet, gate):
    context, held = fleet.connect(fleet.worker()), Hold(gate())
    x = far.ones(3, device=W0)
    x.wait()
    visit(page, context.dashboard().url)
    held(x)
    expect(page.locator("[data-cost=Time]")).to_contain_text("held(x)")

    def tab_to(target):
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        pytest.fail(f"Tab does not reach {target}")

    tab_to(page.locator("#pause"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Paused")
    page.keyboard.press("Space")
    expect(page.get_by_role("status")).to_contain_text("Live")
    tab_to(page.locator("#timeline"))
    for key in ("ArrowLeft", "ArrowDown", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#readout")).to_contain_text(re.compile(r"test.gate on worker 0.*held\(x\)"))
    tab_to(worker := page.get_by_role("button", name="worker 0", exact=True))
    page.keyboard.press("Enter")
    expect(page.locator("#tiles")).to_contain_text("Queued ops · worker 0")
    held.open()
    expect(page.locator("#running li")).to_have_text(["worker 0idle"])
    expect(worker).to_be_focused()
    page.keyboard.press("Escape")
    expect(worker).to_have_attribute("aria-pressed", "false")


def test_many_workers_in_the_dark_and_in_a_narrow_window(page, cleanup):
    cluster = cleanup.enter_context(far.LocalCluster(8, devices=8, threads=1))
    context = cleanup.enter_context(far.connect(cluster))
    visit(page, context.dashboard().url)
    for number in range(8):
        far.ones(128 * (number + 1), device=f"/task:{number}/device:CPU:0").to_device(
            f"/task:{(number + 1) % 8}/device:CPU:0"
        ).wait()
    expect(page.locator("#tiles")).to_contain_text("8 of 8 up64 CPUs")
    expect(page.locator("#pairs li").first).to_have_text("worker 7 → worker 08 KiB")
    expect(page.locator("#heat")).to_be_visible()
    expect(page.locator("#running li")).to_have_text([re.compile("^64 devices.*idle$")])
    assert fits(page) and page.locator("#timeline").bounding_box()["height"] < 500

    body = page.locator("body")
    expect(body).to_have_css("background-color", "rgb(244, 245, 248)")
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", "rgb(14, 17, 24)")
    page.get_by_role("button", name="Light").click()
    expect(body).to_have_css("background-color", "rgb(244, 245, 248)")
    page.set_viewport_size({"width": 360, "height": 700})
    eventually(lambda: fits(page), "the page to fit a narrow window")


def test_an_operators_page_says_when_its_process_has_gone(page, fleet):
    workers = fleet.workers(2)
    with fleet.connect(*workers) as context:
        far.ones(1024, device=W0).to_device(W1).wait()
        eventually(lambda: describe(context, workers[0].address).delivered, "the sender to hear that it arrived")
    cluster = json.dumps({"worker": [worker.address for worker in workers]})
    with operator_dashboard("--cluster", cluster) as process:
        visit(page, process.url)
        expect(page.locator("#pairs")).to_contain_text("8 KiB")
        expect(page.locator("#ops")).to_contain_text("ones")
        expect(page.locator("#timeline")).to_be_hidden()
        workers[0].kill()
        expect(page.locator("#alerts")).to_contain_text("worker 0 is down")
    expect(page.get_by_role("status")).to_contain_text("Disconnected")
    expect(page.locator("#alerts")).to_contain_text("Trying again")
    with operator_dashboard("--cluster", cluster, "--port", urlsplit(process.url).port):
        expect(page.locator("#alerts")).to_contain_text("a new dashboard, which has its own key")
    expect(page.get_by_role("status")).to_contain_text("Disconnected")
    expect(page.locator("#tiles")).to_contain_text("1 of 2 up")


def test_the_networks_peak_counts_what_comes_in(page, fleet):
    visit(page, fleet.connect(fleet.worker()).dashboard().url)
    far.asarray(np.ones(8 << 20), device=W0).wait()
    expect(page.locator(".tile", has_text="Network")).to_contain_text(re.compile(r"peak [\d.]+ MiB/s"))


def test_a_notebook_gets_a_link_and_its_cells_have_names(page, kernel, cleanup, gate, tmp_path):  # noqa: F811
    fleet = Fleet(tmp_path)  # not the fixture, since Jupyter's client keeps a thread when Playwright is running
    cleanup.callback(fleet.close)
    worker, held = fleet.worker(), gate()
    cell = f"import farside as far, support.gated_ops; context = far.connect({worker.address!r}); context.dashboard()"
    ((_, shown),) = outputs(kernel, f"import sys; sys.path.append({str(ROOT / 'tests')!r}); {cell}")
    visit(page, re.search('href="(.*?)"', shown["data"]["text/html"])[1])
    list(
        outputs(kernel, f"x = far.ones(3, device={W0!r})\ny = far.execute('test.gate', x, path={held.path!r}, fail='')")
    )
    kernel.execute("y.numpy()")
    expected = [r"test.gate.*In\[2\] line 2y = far.execute", r"clientwait for a tensor.*In\[3\] line 1y.numpy\(\)"]
    expect(page.locator("#running li")).to_have_text(list(map(re.compile, expected)))
    held.open()
    expect(page.locator("#running li")).to_have_text(["worker 0idle"])


def test_told_to_bind_every_address_it_answers_to_any_name_with_the_key(sealed, fleet):
    url = fleet.connect(fleet.worker()).dashboard(host="0.0.0.0").url
    parts = urlsplit(url)
    assert parts.hostname == socket.gethostname()
    for target, status in ((f"/?{parts.query}", 200), ("/", 403)):
        with request(f"http://127.0.0.2:{parts.port}", target, Host="node7.example.test") as response:
            assert response.status == status
