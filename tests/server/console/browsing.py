"""What a person does in the console."""

import os
from pathlib import Path

from tests.support.servers import ADMIN_KEY

API_KEY = "api-key-for-tests"
MARKUP = "<img src=x onerror=alert(1)>&amp;"


def unlock(page):
    """By keyboard alone: the focus is always in the field that is wanted."""
    for field, key in (("#admin-key", ADMIN_KEY), ("#api-key", API_KEY)):
        page.wait_for_selector(f"{field}:focus")
        page.keyboard.insert_text(key)
        page.keyboard.press("Enter")
    field_called(page, "temperature").wait_for()


def field_called(page, name):
    return page.locator("section:visible").get_by_label(name, exact=True)


def fill_in(page, **values):
    for name, value in values.items():
        field = field_called(page, name)
        if field.evaluate("node => { node.closest('details')?.setAttribute('open', ''); return node.options }"):
            field.select_option(value)
        else:
            field.fill(str(value))


def press(page, name):
    page.get_by_role("button", name=name, exact=True).press("Enter")


def visit(page, name):
    page.get_by_role("link", name=name, exact=True).press("Enter")
    page.wait_for_selector(f"#{name.lower()}-view")


def follow(page, name):
    page.locator("section:visible").get_by_role("link", name=name, exact=True).press("Enter")


def upload(page, name, text):
    field_called(page, "Files").set_input_files({"name": name, "mimeType": "text/plain", "buffer": text.encode()})
    press(page, "Upload")


def fits_a_phone(page):
    """LASTTOKEN_TEST_SCREENSHOTS names a folder that gets the page as it is now, wide and narrow."""
    page.set_viewport_size({"width": 320, "height": 640})
    if folder := os.getenv("LASTTOKEN_TEST_SCREENSHOTS"):
        name = len(list(Path(folder).glob("*.png"))) // 2
        for width in (1200, 320):
            page.set_viewport_size({"width": width, "height": 640})
            page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True)
    return page.evaluate("document.documentElement.scrollWidth") == 320
