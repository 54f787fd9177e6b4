import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.common.by import By

from repro.protocol.io import write_json
from repro.report.view import CaseRow, SuiteSummary
from tests.hostile import MARKUP, TENSOR, hostile_run
from tests.support import gpu_run, need, repro

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
IMAGES = "return [...document.images].map(image => [image.naturalWidth, image.getBoundingClientRect().toJSON()])"


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    need(program and driver, "chromium and chromedriver are not installed; see .ci/install")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    for argument in ["--headless", "--disable-gpu", "--no-first-run", *OFFLINE, *as_root]:
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, Service(driver)) as opened:
        yield opened


def visit(browser, page, width):
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get(Path(page).resolve().as_uri())
    assert browser.get_log("browser") == [], "it asked for something, or broke its own policy"
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width, "it scrolls sideways"
    return browser.find_element(By.TAG_NAME, "main").text


@pytest.mark.parametrize(("name", "charts"), [("thunder-1176", 4), ("grouped-queries", 4)])
def test_a_page_fits_a_wide_and_a_narrow_screen(browser, name, charts):
    repro("report", gpu_run(name), "--out", "page.html")

    for width, columns in ((1280, 2), (360, 1)):
        visit(browser, "page.html", width)
        images = browser.execute_script(IMAGES)
        assert len(images) == charts
        assert all(natural and box["width"] >= 300 and box["right"] <= width for natural, box in images)
        assert min(len({box["left"] for _, box in images}), 2) == columns
        assert browser.find_element(By.CLASS_NAME, "answer").location["y"] < 400


@pytest.mark.parametrize("width", [1280, 360])
def test_markup_in_a_title_an_error_or_a_tensor_is_shown_and_not_run(browser, width):
    repro("report", hostile_run(), "--out", "page.html")

    text = visit(browser, "page.html", width)

    assert browser.title.startswith(f"case: {MARKUP}")
    assert TENSOR in text and f"ValueError: {MARKUP}" in text
    assert browser.find_elements(By.CSS_SELECTOR, "script, a, b, [onerror]") == []
    assert [natural > 0 for natural, _ in browser.execute_script(IMAGES)] == [True] * 4


def test_the_index_leads_to_each_case(browser):
    shutil.copytree(gpu_run("no-fusion"), "all/no-fusion")
    rows = [
        CaseRow("no-fusion", "one-gpu", "reproduced", True, "", "x"),
        CaseRow("other", "cpu", "skipped", None, MARKUP),
    ]
    write_json(Path("all/summary.json"), SuiteSummary(rows))
    repro("report", "all", "--out", "all/index.html")
    repro("report", "all/no-fusion", "--out", "all/no-fusion/report.html")

    for width in (1280, 360):
        text = visit(browser, "all/index.html", width)
        assert "1 as expected, 1 skipped" in text and MARKUP in text
    browser.find_element(By.LINK_TEXT, "no-fusion").click()
    assert browser.find_element(By.CSS_SELECTOR, ".answer strong").text == "REPRODUCED"
