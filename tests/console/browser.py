"""A test case with a server and a browser page of its own."""

import json
import os
from typing import Any, ClassVar

import served
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import Browser, ConsoleMessage, Locator, expect, sync_playwright

PATIENCE_MS = 60_000
EXAMPLES = served.ROOT / "examples"
WIDE, NARROW = {"width": 1200, "height": 800}, {"width": 360, "height": 700}


def program(inputs: dict[str, tuple[str, list[int | str]]], *ops: tuple[str, list[str], str]) -> str:
    """As text for a form, and with only the last operator's result as an output."""
    return served.program(inputs, *ops, outputs=[ops[-1][2]]).decode()


def unary(op: str) -> str:
    return program({"x": ("FP32", ["batch", 2])}, (op, ["x"], "y"))


class ConsoleCase(served.Served):
    """Fails if a script throws, the content security policy refuses anything, or a request goes to another host."""

    admin_key: ClassVar[str | None] = None
    browser: ClassVar[Browser]

    @classmethod
    def setUpClass(cls) -> None:
        playwright = sync_playwright().start()
        cls.addClassCleanup(playwright.stop)
        # Every name but loopback fails to resolve, so the browser's own background calls go nowhere.
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        cls.browser = playwright.chromium.launch(executable_path=os.environ["CHROMIUM"], args=[only_loopback])
        cls.addClassCleanup(cls.browser.close)
        expect.set_options(timeout=PATIENCE_MS)

    def setUp(self) -> None:
        self.server = self.start("--device", "cpu", *(["--admin-key", self.admin_key] if self.admin_key else []))
        self.url = f"http://{self.server.address}"
        self.page = self.browser.new_page(viewport=WIDE, base_url=self.url)
        self.addCleanup(self.page.close)
        self.page.set_default_timeout(PATIENCE_MS)
        self.faults: list[str] = []
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.page.on("console", self.note_error)
        own = self.url, f"blob:{self.url}"
        self.page.on("request", lambda sent: None if sent.url.startswith(own) else self.faults.append(sent.url))

    def note_error(self, message: ConsoleMessage) -> None:
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def tearDown(self) -> None:
        self.assertEqual(self.faults, [])

    def api(self, method: str, path: str, **body: Any) -> Any:
        """Calls the server as an administrator, and not through the page."""
        headers = served.bearer(str(self.admin_key))
        reply = self.page.request.fetch(path, method=method, headers=headers, **body)
        self.assertTrue(reply.ok, reply.text())
        return reply.json() if reply.body() else None

    def upload(self, name: str, text: str, **settings: Any) -> None:
        self.api("POST", f"/v1/models/{name}/versions", multipart={"program": text, "settings": json.dumps(settings)})

    def press(self, label: str) -> None:
        """Presses a button with the keyboard."""
        self.page.get_by_role("button", name=label, exact=True).last.press("Enter")

    def drop(self, name: str, content: str | bytes) -> None:
        make = """([name, bytes]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], name));
            return transfer;
        }"""
        file = [name, list(content.encode() if isinstance(content, str) else content)]
        self.page.dispatch_event("main", "drop", {"dataTransfer": self.page.evaluate_handle(make, file)})

    def follow(self, label: str) -> None:
        self.page.get_by_role("link", name=label, exact=True).press("Enter")

    def sees(self, text: str) -> None:
        expect(self.page.locator("body")).to_contain_text(text, use_inner_text=True)

    def compared(self, figure: str) -> Locator:
        """A cell for each version that is shown side by side."""
        title = self.page.get_by_role("rowheader", name=figure, exact=True)
        return self.page.get_by_role("row").filter(has=title).get_by_role("cell")

    def check_looks(self, name: str) -> None:
        """Light and wide, then dark and narrow: axe finds no fault, and the page does not scroll sideways."""
        for scheme, size in ("dark", NARROW), ("light", WIDE):
            self.page.emulate_media(color_scheme=scheme)
            self.page.set_viewport_size(size)
            results = Axe().run(self.page, options={"resultTypes": ["violations"], "preload": False})
            if folder := os.environ.get("SCREENSHOTS"):
                self.page.screenshot(path=f"{folder}/{name}-{scheme}.png", full_page=True, caret="initial")
            self.assertEqual(results.violations_count, 0, f"{name}, {scheme}: {results.generate_report()}")
            self.assertLessEqual(self.page.evaluate("document.documentElement.scrollWidth"), size["width"], name)
