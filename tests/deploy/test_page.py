import pytest
from browser import PHONE, chromium, scrolls_sideways, visit
from deploy.support import encoded, picture, running
from playwright.sync_api import expect

from regraft.deploy.server import create_app

expect.set_options(timeout=30_000)

HAND_OVER = """([kind, bytes]) => {
  const files = new DataTransfer();
  files.items.add(new File([new Uint8Array(bytes)], "given.png"));
  document.dispatchEvent(kind === "drop"
    ? new DragEvent(kind, { dataTransfer: files }) : new ClipboardEvent(kind, { clipboardData: files }));
}"""
CAMERA = """navigator.mediaDevices.getUserMedia = async () => {
  const context = document.createElement("canvas").getContext("2d");
  const scene = await createImageBitmap(new Blob([new Uint8Array(bytes)]));
  setInterval(() => context.drawImage(scene, 0, 0, 300, 150), 20);
  return (window.stream = context.canvas.captureStream());
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def address(stacked_file):
    with running(create_app(stacked_file)) as port:
        yield f"http://127.0.0.1:{port}/"


def choose(page, content, name="photo.png"):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a picture").click()
    chooser.value.set_files({"name": name, "mimeType": "application/octet-stream", "buffer": content})


def test_a_chosen_picture_shows_its_classes_and_heatmap(browser, address):
    with visit(browser, address, viewport=PHONE) as page:
        expect(page.locator("#classes li")).to_have_text(["<b>Red</b>", "NA", "青"])
        choose(page, encoded(picture(30), "TIFF"), "<img src=x>.tif")
        expect(page.locator("#answer")).to_have_text("<b>Red</b>")
        expect(page.locator("#name")).to_have_text("<img src=x>.tif")
        expect(page.locator("#top li")).to_have_count(3)
        with_heat = page.evaluate("canvas.toDataURL()")
        page.get_by_label("Heatmap").uncheck()
        assert page.evaluate("canvas.toDataURL()") != with_heat
        assert not scrolls_sideways(page)


def test_a_picture_can_be_dropped_pasted_or_photographed(browser, address):
    with visit(browser, address) as page:
        for kind, seed, answer in [("drop", 32, "青"), ("paste", 30, "<b>Red</b>")]:
            page.evaluate(HAND_OVER, [kind, list(encoded(picture(seed)))])
            expect(page.locator("#answer")).to_have_text(answer)
        page.evaluate(f"bytes => {{ {CAMERA} }}", list(encoded(picture(31))))
        page.get_by_role("button", name="Take a photo").click()
        expect(page.locator("#video")).to_have_js_property("videoWidth", 300)
        page.get_by_role("button", name="Use this photo").click()
        expect(page.locator("#answer")).to_have_text("NA")
        assert page.evaluate("stream.active") is False


def test_a_bad_file_shows_its_cause_and_no_stale_answer(browser, address):
    with browser.new_page() as page:  # `visit` would count the refusal as a fault
        page.goto(address)
        choose(page, encoded(picture(31)))
        expect(page.locator("#answer")).to_be_visible()
        choose(page, b"%PDF-1.7", "scan.pdf")
        expect(page.get_by_role("alert")).to_have_text("scan.pdf: a PDF document, not an image.")
        expect(page.locator("#answer")).to_be_hidden()


def test_the_page_asks_for_the_token_and_shows_several_labels(browser, tagger, tagger_file):
    app, photo = create_app(tagger_file, token="secret"), encoded(picture(30))
    with running(app) as port, visit(browser, f"http://127.0.0.1:{port}/") as page:
        page.get_by_label("token").fill("secret")
        page.get_by_role("button", name="Unlock").click()
        expect(page.locator("#about")).to_contain_text("Any number of 3 labels")
        choose(page, photo)
        expect(page.locator("#answer")).to_have_text(", ".join(tagger.predict(photo).labels))


def test_the_api_page_needs_no_outside_resource(browser, address):
    with visit(browser, address + "docs") as page:
        expect(page.get_by_text("/explain", exact=True)).to_be_visible()
