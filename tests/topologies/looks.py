"""The three ways in which a person looks at a topology."""

import asyncio
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tillerman_core.settings.load import load_either
from tillerman_deploy.admin import Administrator
from tillerman_deploy.boot import parse_options
from tillerman_deploy.doctor.servers import ServerDoctor
from tillerman_lab import programs
from tillerman_lab.network import inside


def findings(lab):
    path = lab.folder / "ctl1" / "controller.toml"
    admin = Administrator(lab.admin.user, lab.admin.password)
    options = {name: parse_options((lab.folder / name / "my.cnf").read_text()) for name in lab.names("database")}
    doctor = ServerDoctor(path, lab.cluster, load_either(path).clusters[lab.cluster], admin, options)
    with inside(lab.client_netns):
        return asyncio.run(doctor.examine())


def checks(lab):
    return {(one.check, one.where) for one in findings(lab)}


@contextmanager
def _page(lab):
    errors = []
    chromium = programs.which("chromium") or pytest.skip("chromium is not on PATH")
    with inside(lab.client_netns), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"]).new_page(
            ignore_https_errors=True
        )
        page.on("pageerror", errors.append)
        page.goto(f"{lab.api[0]}/#/clusters/{lab.cluster}")
        page.get_by_label("tokens").fill(lab.token)
        page.get_by_role("button", name="Sign in").click()
        yield page
    assert errors == []


def page_shows(lab, picture, **texts):
    """On the card of each server that is named. Returns how far down the page each lies."""
    with _page(lab) as page:
        cards = {name: page.locator(f"[data-node='server {name}']") for name in texts}
        for name, text in texts.items():
            expect(cards[name]).to_contain_text(text, timeout=30_000)
        if folder := os.environ.get("TILLERMAN_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{picture}.png"), full_page=True)
        return {name: card.bounding_box()["y"] for name, card in cards.items()}
