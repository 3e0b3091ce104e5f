"""The console on a server that needs keys."""

from typing import Any

from browser import ConsoleCase, unary
from playwright.sync_api import expect

ADMIN_KEY = "the-admin-key-of-the-tests"


class Access(ConsoleCase):
    admin_key = ADMIN_KEY

    def sign_in(self, key: str) -> None:
        expect(self.page.get_by_label("Key", exact=True)).to_be_focused()
        self.page.get_by_label("Key", exact=True).fill(key)
        self.page.keyboard.press("Enter")

    def make_key(self, role: str) -> Any:
        return self.api("POST", "/v1/keys", data={"name": role, "role": role, "models": ["team-*"]})

    def test_the_page_needs_no_key_and_runs_only_its_own_files(self) -> None:
        policy = self.page.goto("/").headers["content-security-policy"]
        self.assertIn("default-src 'none'; script-src 'self';", policy)
        self.assertNotIn("unsafe", policy)
        refusal = self.page.request.post("/")
        self.assertEqual((refusal.status, refusal.json()["code"]), (405, "method_not_allowed"))

    def test_an_administrator_signs_in_and_manages_keys(self) -> None:
        self.page.goto("/#/keys")
        self.sign_in("not the key")
        expect(self.page.get_by_role("alert")).to_contain_text("the key is wrong")
        self.check_looks("sign-in")
        self.sign_in(f" {ADMIN_KEY} ")
        self.sees("No keys yet")

        self.page.get_by_label("Name").fill("search app")
        self.page.get_by_label("Role").select_option("deploy")
        self.page.get_by_label("Models, as in").fill("a-*, b")
        self.press("Make key")
        expect(self.page.locator("tbody")).to_contain_text("search app")
        made = {"Authorization": f"Bearer {self.page.locator('pre').inner_text()}"}
        rights = self.page.request.get("/v1/whoami", headers=made).json()
        self.assertEqual(rights, {"role": "deploy", "models": ["a-*", "b"]})
        self.check_looks("keys")

        self.page.reload()
        self.press("Revoke")
        self.press("Revoke")
        self.sees("No keys yet")
        self.press("Sign out")
        self.page.reload()
        self.sees("This server needs a key")

    def test_each_role_is_offered_only_what_it_may_do(self) -> None:
        for name in "team-a", "secret":
            self.upload(name, unary("Neg"))
        refused: list[str] = []
        self.page.on("response", lambda reply: refused.append(reply.url) if reply.status == 403 else None)
        for role, may_deploy in ("infer", False), ("deploy", True):
            key = self.make_key(role)
            self.page.goto("/#/models")
            self.sign_in(key["key"])
            expect(self.page.locator("tbody a")).to_have_text(["team-a"])
            expect(self.page.get_by_role("navigation", name="Sections").get_by_role("link")).to_have_text(
                ["Models", "API"]
            )
            expect(self.page.get_by_role("button", name="Upload a model")).to_have_count(int(may_deploy))
            self.follow("team-a")
            self.follow("Try it")
            self.press("Send")
            self.sees("-1, -1")
            self.follow("Plan")
            self.sees("Memory over time")
            self.follow("Versions and traffic")
            self.sees("Requests that name no version")
            expect(self.page.get_by_role("button", name="Apply weights")).to_have_count(int(may_deploy))
            self.page.goto("/#/nodes")
            self.sees("needs a key with the role admin")

            self.api("DELETE", f"/v1/keys/{key['id']}")
            self.follow("Models")
            self.sees("This server needs a key")
        self.assertEqual(refused, [])
