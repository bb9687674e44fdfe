"""Ways to use the pages in a browser. With KYVVU_SCREENSHOTS set to a folder, each is saved."""

import os


def sign_in(page, server, path="/", name="on-call"):
    page.goto(server.url + path)
    look(page, "signin")
    page.fill("[name=key]", server.key(name, "approver"))
    page.click("text=Sign in >> nth=-1")
    page.wait_for_selector("header nav")


def look(page, name):
    """Nothing runs off the side, on a desktop or a phone."""
    for width in (360, 1160):
        page.set_viewport_size({"width": width, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        if folder := os.environ.get("KYVVU_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True)
