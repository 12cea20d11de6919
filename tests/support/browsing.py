"""Finding one's way around the web page."""

from safetensors.torch import load_file

from .processes import eventually

# On a loaded machine any scan may count as slow, and the listing would then lag behind the test.
SCANNING_ALWAYS = "from ckptsvc.service import registry; registry._QUICK_SCAN_SECONDS = 60"


def id_of(client, name):
    items = client.get("/v1/checkpoints", params={"page_size": 1000}).json()["items"]
    return next(item["id"] for item in items if name in item["name"])


def visit(page, client, name=None, view="overview"):
    page.goto(f"{client.base_url}/#/" + (f"c/{id_of(client, name)}/{view}" if name else ""))


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def downloaded(page, link):
    with page.expect_download() as download:
        link.click()
    return load_file(download.value.path())


def poll_often(page):
    page.context.add_init_script("const wait = setTimeout; window.setTimeout = (work, pause) => wait(work, pause / 10)")


def held_request(page, pattern, action):
    """Calls `action`, and returns the route of the first matching request, which is not yet answered."""
    held = []
    page.route(pattern, lambda route: held.append(route), times=1)
    action()
    eventually(lambda: page.title() and held)  # routes are handled only during a call to the browser
    return held[0]
