"""`/docs` works under its content security policy, with no other host to reach."""

from browser import EXAMPLES, ConsoleCase
from playwright.sync_api import Locator, expect


class ApiBrowser(ConsoleCase):
    def open(self, operation: str) -> Locator:
        block = self.page.locator(f"#operations-{operation}")
        block.locator(".opblock-summary-control").click()
        return block

    def execute(self, block: Locator) -> Locator:
        block.get_by_role("button", name="Execute").click()
        return block.locator(".live-responses-table .response")

    def test_a_program_is_uploaded_and_runs_the_example_request(self) -> None:
        self.page.goto("/docs")
        upload = self.open("models-upload_version")
        upload.locator('[data-property-name="program"] input[type=file]').set_input_files(EXAMPLES / "digits.json")
        expect(self.execute(upload)).to_contain_text('"version": 1')
        expect(self.execute(self.open("inference-infer"))).to_contain_text('"model_name": "digits"')
