"""The controller's page, in Chromium. TILLERMAN_SCREENSHOTS names a folder for pictures of it."""

import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.oncall.person import ODD_TEXT, VIEWER, add_viewer
from tests.support import until_whole
from tillerman_lab import access, faults, lifecycle, programs
from tillerman_lab.network import inside

WIDE, NARROW = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
expect.set_options(timeout=60_000)


@pytest.fixture
def chromium():
    return programs.which("chromium") or pytest.skip("chromium is not on PATH")


@pytest.fixture
def page(chromium, any_lab):
    """It runs in the lab's network. It may ask only the controller for anything, and may raise no error."""
    faults_seen = []
    with inside(any_lab.client_netns), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"]).new_page(
            viewport=WIDE, ignore_https_errors=True
        )
        page.on("request", lambda one: one.url.startswith((any_lab.api[0], "data:")) or faults_seen.append(one.url))
        page.on("pageerror", faults_seen.append)
        page.on(
            "console",
            lambda one: (
                re.search("Content Security|TypeError: (?!Failed to fetch)", one.text) and faults_seen.append(one.text)
            ),
        )
        yield page
    assert faults_seen == []


def look(page, name):
    """Wide, and on a phone, where nothing may stick out."""
    for size, viewport in (("narrow", NARROW), ("wide", WIDE)):
        page.set_viewport_size(viewport)
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
        if folder := os.environ.get("TILLERMAN_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{size}.png"), full_page=True)


def sign_in(page, token):
    page.get_by_label("tokens").fill(token)
    page.get_by_role("button", name="Sign in").click()


def press(within, name):
    within.get_by_role("button", name=name).click()


def server(page, name):
    return page.locator(f'[data-node="server {name}"]')


def test_page_through_a_failover_a_switchover_and_maintenance(any_lab, page):
    lab, dialog = any_lab, page.get_by_role("dialog")
    page.goto(f"{lab.api[0]}/#/clusters/lab")
    sign_in(page, "not-a-token")
    expect(page.locator("#sign-in")).to_contain_text("not one of the controller's")
    sign_in(page, lab.token)
    expect(server(page, "db1")).to_contain_text("writable")
    # To two hosts, from both to the primary, and from that to two replicas.
    expect(page.locator(".wires path")).to_have_count(6)
    expect(server(page, "db2").locator(".chart path")).to_have_attribute("d", re.compile("^M.*L"))
    look(page, "healthy")

    faults.kill(lab, "db1")
    expect(server(page, "db1")).to_contain_text("unreachable")
    expect(page.get_by_role("link", name="lab: failover")).to_be_visible()
    look(page, "failed-over")
    page.get_by_role("link", name="lab: failover").click()
    expect(page.locator("dl")).to_contain_text("No acknowledged write was lost")
    expect(page.locator(".steps li", has_text="revoke")).to_contain_text(re.compile(r"[\d.]+ m?s"))
    look(page, "incident")
    page.get_by_role("link", name="Runbook").click()
    expect(page.locator("main")).to_contain_text("It boots read-only")

    epoch = until_whole(lab)["epoch"]
    page.goto(f"{lab.api[0]}/#/clusters/lab")
    press(server(page, "db1"), "Promote…")
    dialog.get_by_label("Reason").fill(ODD_TEXT)
    dialog.get_by_role("button", name="Preview").dblclick()
    expect(dialog).to_contain_text("db1 becomes the primary")
    assert access.status(lab)["epoch"] == epoch
    look(page, "preview")
    press(dialog, "Promote db1")
    expect(page.get_by_role("heading", name="to db1 succeeded")).to_be_visible()
    expect(page.locator("main")).to_contain_text(ODD_TEXT)
    look(page, "switchover")

    lifecycle.wait_until_ready(lab)
    page.get_by_role("link", name="lab").click()
    for name in ("db3", "db2"):
        press(server(page, name), "Maintenance…")
        dialog.get_by_label("Reason").fill(f"<img src=x onerror=alert(1)>{ODD_TEXT}")
        press(dialog, "Preview")
        if name == "db3":
            expect(dialog).to_contain_text("db3 serves no reads")
            press(dialog, "Take db3 out of service")
    expect(dialog).to_contain_text("Refused (last_acker)")
    press(dialog, "Close")
    expect(page.locator(".note", has_text="db3 was put")).to_contain_text(ODD_TEXT)
    assert (page.locator("main script, main img").count(), page.title()) == (0, "lab · tillerman")
    look(page, "maintenance")
    press(server(page, "db3"), "End maintenance…")
    press(dialog, "Preview")
    press(dialog, "Let db3 return")
    expect(server(page, "db3")).to_contain_text("acker")

    faults.freeze(lab, "ctl1")
    expect(page.get_by_role("alert")).to_contain_text("Stale")
    expect(page.get_by_role("button", name="Switch over…")).to_be_hidden()
    look(page, "stale")
    faults.heal(lab)
    expect(page.locator("#freshness")).to_have_text("live")
    page.get_by_role("link", name="Audit").click()
    expect(page.locator("main")).to_contain_text(f"reason={ODD_TEXT}")
    look(page, "audit")


def test_viewer_sees_the_worst_cluster_first_and_no_button_and_the_docs_work_offline(any_lab, page):
    lab = any_lab
    nowhere = {"mode": "observe", "password": "wrong", "timing": "fast"}
    add_viewer(lab, shop=lambda like: like | nowhere)
    page.goto(lab.api[0])
    sign_in(page, VIEWER)
    expect(page.locator(".cluster h2")).to_have_text(["shop", "lab"])
    expect(page.locator(".cluster").first).to_contain_text("refused the account")
    look(page, "overview")
    page.locator(".cluster").last.click()
    expect(server(page, "db2")).to_be_visible()
    assert page.locator("main button").count() == 0

    page.get_by_role("link", name="API").click()
    expect(page.locator(".opblock-summary", has_text="/switchover")).to_be_visible()
