"""The console on a server that needs keys."""

from datetime import UTC, datetime, timedelta
from typing import Any

from browser import ConsoleCase, unary
from playwright.sync_api import expect

ADMIN_KEY = "the-admin-key-of-the-tests"
NOTE_PAUSES = """
    const wait = setTimeout;
    window.pauses = [];
    window.setTimeout = (then, ms) => (ms >= 1000 && pauses.push(ms), wait(then, ms));
"""


class Access(ConsoleCase):
    admin_key = ADMIN_KEY

    def sign_in(self, key: str) -> None:
        expect(self.page.get_by_label("Key", exact=True)).to_be_focused()
        self.page.get_by_label("Key", exact=True).fill(key)
        self.page.keyboard.press("Enter")

    def make_key(self, role: str, **more: Any) -> Any:
        return self.api("POST", "/v1/keys", data={"name": role, "role": role, "models": ["team-*"], **more})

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
        self.assertEqual(rights, {"role": "deploy", "models": ["a-*", "b"], "expires_at": None, "limits": {}})
        self.check_looks("keys")

        self.page.reload()
        self.press("Revoke")
        self.press("Revoke")
        self.sees("No keys yet")
        self.press("Sign out")
        self.page.reload()
        self.sees("This server needs a key")

    def test_a_key_is_made_with_an_expiry_and_limits_and_is_marked_once_it_has_expired(self) -> None:
        self.make_key("infer")
        self.page.context.new_cdp_session(self.page).send("Emulation.setTimezoneOverride", {"timezoneId": "Asia/Tokyo"})
        self.page.goto("/#/keys")
        self.sign_in(ADMIN_KEY)
        self.page.get_by_label("Name").fill("<b>scraper</b>")
        self.page.get_by_label("Role").select_option("monitor")
        for label, limit in ("Requests a minute", 600), ("Tokens a minute", 123456), ("Requests at once", 1):
            self.page.get_by_label(label).fill(str(limit))
        self.page.get_by_label("Expires").fill("2001-01-01T09:00")
        self.press("Make key")
        expect(self.page.get_by_role("alert")).to_contain_text("must be after this server's time")
        self.page.get_by_label("Expires").fill("2999-01-01T09:00")
        self.press("Make key")
        rows = self.page.locator("tbody tr")
        expect(rows.nth(1).locator("td").nth(3).locator("div")).to_have_text(
            ["600 requests a minute", "123,456 tokens a minute", "1 request at once"]
        )
        made = self.api("GET", "/v1/keys")["keys"][1]
        limits = {"requests_per_minute": 600, "tokens_per_minute": 123456, "concurrent_requests": 1}
        self.assertEqual((made["role"], made["expires_at"]), ("monitor", "2999-01-01T00:00:00.000Z"))
        self.assertEqual(made["limits"], limits)

        self.make_key("deploy", expires_at=(datetime.now(UTC) + timedelta(days=1)).isoformat())
        self.page.clock.set_fixed_time(datetime.now(UTC) + timedelta(days=2))
        self.page.reload()
        expect(rows.locator(".name:text('scraper')")).to_have_text("<b>scraper</b>")
        expect(rows.locator(".badge")).to_have_text(["infer", "monitor", "deploy", "expired"])
        self.check_looks("key-limits")

    def test_a_monitor_key_and_a_revoked_one_are_explained(self) -> None:
        self.page.goto("/")
        self.sign_in(self.make_key("monitor")["key"])
        expect(self.page.get_by_role("alert")).to_contain_text("a monitor key, which only reads /metrics")
        self.check_looks("monitor")
        key = self.make_key("infer")
        self.sign_in(key["key"])
        self.sees("No models to show")
        self.api("DELETE", f"/v1/keys/{key['id']}")
        expect(self.page.get_by_role("alert")).to_contain_text("You were signed out: the key is wrong, or was revoked")

    def test_a_key_past_its_limit_is_told_so_and_stays_signed_in(self) -> None:
        self.page.goto("/")
        self.sign_in(self.make_key("admin", limits={"requests_per_minute": 1})["key"])
        for _ in range(2):
            self.sees("Too many requests")
            self.sees("its limit of 1 requests_per_minute; try again in")
            expect(self.page.get_by_role("button", name="Sign out")).to_be_visible()
            self.page.reload()
        self.sees("Too many requests")
        self.check_looks("limited")
        self.press("Sign out")
        self.sees("This server needs a key")

    def test_polling_keeps_within_a_limit_and_waits_as_a_429_asks(self) -> None:
        self.page.add_init_script(NOTE_PAUSES)
        self.page.goto("/#/activity")
        self.sign_in(self.make_key("admin", limits={"requests_per_minute": 120})["key"])
        self.sees("4 min ago")
        self.assertEqual(self.page.wait_for_function("() => pauses[0]").json_value(), 2000)
        refusal = {"code": "overloaded", "error": "try again in 5 s"}
        self.page.route(
            "**/metrics", lambda route: route.fulfill(status=429, headers={"Retry-After": "5"}, json=refusal)
        )
        self.sees("try again in 5 s")
        self.page.wait_for_function("() => pauses.some((ms) => ms > 3000)")
        self.page.unroute("**/metrics")
        expect(self.page.locator("main")).not_to_contain_text("try again")
        self.sees("admin key")

    def test_a_read_that_meets_a_short_429_is_tried_again(self) -> None:
        self.upload("team-a", unary("Neg"))
        self.page.route("**/ready", lambda route: route.fulfill(status=429, headers={"Retry-After": "1"}), times=1)
        self.page.goto("/#/models/team-a")
        self.sign_in(self.make_key("infer", limits={"concurrent_requests": 1})["key"])
        expect(self.page.locator("[data-model] .badge")).to_have_text("ready")

    def test_the_names_of_keys_are_not_read_as_figures(self) -> None:
        self.upload("m", unary("Neg"))
        forged = ["millrace_store_up 0", "millrace_resident_bytes 1e15"]
        for name in 'model="m"', '",model="m",version="7', "\\", "\u2028".join(["", *forged, ""]):
            self.make_key("infer", name=name)
        self.page.goto("/#/activity")
        self.sign_in(ADMIN_KEY)
        expect(self.page.locator(".tiles dd").first).to_have_text("0")
        expect(self.page.locator(".tiles dd").last).not_to_contain_text("TiB")
        expect(self.page.get_by_role("alert")).to_have_count(0)
        read = """async () => {
            const { models } = (await import("./console/scripts/metrics.js")).live.latest;
            return [...models].map(([name, { versions }]) => [name, versions.size]);
        }"""
        self.assertEqual(self.page.evaluate(read), [["m", 0]])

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
            self.sees("Live figures need a key with the role admin")
            expect(self.page.get_by_role("button", name="Apply weights")).to_have_count(int(may_deploy))
            self.page.goto("/#/nodes")
            self.sees("needs a key with the role admin")

            self.api("DELETE", f"/v1/keys/{key['id']}")
            self.follow("Models")
            self.sees("This server needs a key")
        self.assertEqual(refused, [])
