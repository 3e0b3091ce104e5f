"""Uploading, trying, routing and inspecting models in the console."""

import itertools
import json
import re
import time

import served
from browser import EXAMPLES, ConsoleCase, program, unary
from playwright.sync_api import Route, expect

ONE_ROW = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}
# It gains a second at each reading.
CLOCK_OF_READINGS = "let now = 0; performance.now = () => (now += 1000);"


class Models(ConsoleCase):
    def test_a_newcomer_uploads_the_example_and_runs_it(self) -> None:
        self.page.goto("/")
        self.sees("Drop a model here")
        self.check_looks("empty")
        self.press("Use an example")
        expect(self.page.get_by_label("Model name")).to_be_focused()
        self.check_looks("upload")
        self.page.keyboard.press("Enter")
        self.sees("[batch, 5, 3]")
        self.check_looks("overview")

        self.follow("Try it")
        self.page.get_by_label("Values").fill("1 1 1\n0 0 1\n0 1 .9\n[0, 1, 0], [0, 1., 0]")
        self.page.keyboard.press("Control+Enter")
        expect(self.page.locator("pre").first).to_have_text("7")
        expect(self.page.get_by_role("link", name="Try it")).to_have_attribute("aria-current", "page")
        self.check_looks("try")

        self.page.get_by_label("batch").fill("2")
        self.press("Send")
        expect(self.page.get_by_role("alert")).to_contain_text("pixels")
        self.page.get_by_label("Values").fill("1")
        self.press("Send")
        expect(self.page.locator("pre").first).to_have_text("8, 8")

    def test_a_refused_drop_says_why_and_a_good_one_is_stored(self) -> None:
        self.page.goto("/")
        self.sees("Drop a model here")
        self.drop("my model (2).json", unary("Rleu"))
        expect(self.page.get_by_label("Model name")).to_have_value("my-model-2-")
        self.press("Upload")
        expect(self.page.get_by_role("alert")).to_contain_text("Relu")

        self.drop("m.json", unary("Relu"))
        self.page.get_by_text("Settings").click()
        self.page.get_by_label("Settings, as JSON").fill('{"max_queue": 7}')
        self.press("Upload")
        self.sees("Digest")
        self.assertEqual(self.api("GET", "/v1/models/m/versions/1")["settings"]["max_queue"], 7)

        self.drop("other.json", unary("Neg"))
        self.press("Upload")
        self.sees("Uploaded m version 2")

    def test_an_upload_shows_its_progress_and_can_be_cancelled(self) -> None:
        self.page.goto("/")
        self.press("Choose files")
        weights, source = self.server.folder / "weights.bin", self.server.folder / "m.json"
        weights.write_bytes(bytes(16 << 20))
        source.write_text(unary("Relu"))
        self.page.get_by_role("dialog").get_by_label("Files").set_input_files([weights, source])
        self.sees("m.json and 1 more file, 16 MiB")
        slow = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 50_000}
        network = self.page.context.new_cdp_session(self.page)
        network.send("Network.enable")
        network.send("Network.emulateNetworkConditions", slow)
        self.press("Upload")
        self.sees("B of 16 MiB")
        with self.page.expect_event("requestfailed"):
            self.press("Cancel")
        self.assertEqual(self.api("GET", "/v1/models")["models"], [])

    def answer_uploads_at_once(self) -> None:
        """Leaves out the console's wait, so that the server gives a 202 however quickly it compiles."""

        def hurry(route: Route) -> None:
            self.assertEqual(route.request.headers["prefer"], "respond-async, wait=10")
            route.continue_(headers=route.request.headers | {"prefer": "respond-async"})

        self.page.route("**/v1/models/m/versions", hurry)
        self.page.goto("/")
        self.sees("Drop a model here")

    def test_a_long_upload_is_followed_to_its_end(self) -> None:
        self.answer_uploads_at_once()
        for op, end in ("Rleu", "Relu"), ("Neg", "Uploaded m version 1"), ("Neg", "that is already version 1"):
            self.drop("m.json", unary(op))
            with self.page.expect_response(lambda reply: reply.status == 202):
                self.press("Upload")
            self.sees(end)
        self.sees("Digest")

    def test_an_upload_outlasts_failures_to_read_its_status(self) -> None:
        self.answer_uploads_at_once()
        statuses = "**/uploads/*"
        self.page.route(statuses, lambda route: route.abort())
        self.drop("m.json", unary("Neg"))
        self.press("Upload")
        self.sees("Still waiting to hear how it ends: The server did not answer")
        self.page.route(statuses, lambda route: route.fulfill(status=502))
        self.sees("status 502")
        self.check_looks("upload-waiting")
        self.page.route(statuses, lambda route: route.fulfill(json={"id": "0", "state": "running"}))
        self.sees("Compiling and storing")
        self.page.unroute(statuses)
        self.sees("Uploaded m version 1")

        self.sees("Digest")
        self.page.route(statuses, lambda route: route.abort())
        self.drop("m.json", unary("Abs"))
        self.press("Upload")
        self.sees("Still waiting")
        self.press("Cancel")
        self.sees("The server has the files, and may still store them as m")

    def test_a_canary_is_compared_with_the_version_that_it_replaces(self) -> None:
        def send(version: int, count: int, body: object = ONE_ROW) -> None:
            for _ in range(count):
                served.call(self.server, "POST", f"/v2/models/m/versions/{version}/infer", body)

        for op in "Abs", "Neg", "Relu":
            self.upload("m", unary(op))
        self.api("PUT", "/v1/models/m/traffic", data={"weights": {"2": 90, "3": 10}})
        send(2, 5)
        self.page.goto("/#/models/m/versions")
        self.sees("Too few requests to judge version 2 and version 3")
        # The second reading gives a rate, so the count has begun.
        expect(self.compared("Requests a second, now")).to_have_text(["0", "0"])
        expect(self.compared("Median latency")).to_have_text(["–", "–"])

        send(2, 100)
        send(3, 6)
        send(3, 2, {"inputs": []})
        expect(self.compared("Requests")).to_have_text(["100", "too few 8"])
        expect(self.compared("Errors")).to_have_text(["0%", "25%"])
        self.sees("Too few requests to judge version 3:")
        for figure in "Mean latency", "Median latency", "99th percentile":
            expect(self.compared(figure)).to_have_text([re.compile(r"\d m?s")] * 2)
        expect(self.compared("First token, median")).to_have_count(0)
        self.check_looks("canary")

        send(3, 92)
        expect(self.page.locator("main")).not_to_contain_text("few")
        self.press("Count from now")
        send(1, 1)
        expect(self.compared("Requests")).to_have_text(["too few 1", "too few 0", "too few 0"])

    def test_each_version_has_its_own_figures_summed_over_servers(self) -> None:
        seconds = itertools.count()

        def reading() -> str:
            second = next(seconds)
            server = second % 2
            lines = [f"millrace_start_time_seconds {server}"]
            for version, rate, low, high in (1, 100, 0.001, 0.002), (2, 10, 0.1, 0.2):
                labels, count = f'model="m",version="{version}"', server * 10**6 + second * rate
                lines.append(f'millrace_requests_total{{{labels},status="200"}} {count}')
                lines.append(f"millrace_version_duration_seconds_sum{{{labels}}} {count * high}")
                for bound, within in (low, 0), (high, count), ("+Inf", count):
                    lines.append(f'millrace_version_duration_seconds_bucket{{le="{bound}",{labels}}} {within}')
            return "\n".join(lines)

        for op in "Neg", "Abs":
            self.upload("m", unary(op))
        self.page.add_init_script(CLOCK_OF_READINGS)
        self.page.route("**/metrics", lambda route: route.fulfill(body=reading()))
        self.page.goto("/#/models/m/versions")
        expect(self.compared("Mean latency")).to_have_text(["2 ms", "200 ms"])
        expect(self.compared("Median latency")).to_have_text(["1.5 ms", "150 ms"])
        expect(self.compared("99th percentile")).to_have_text(["1.99 ms", "199 ms"])
        # They tend to 200 and 20, and one server alone would give 100 and 10.
        expect(self.compared("Requests a second, now")).to_have_text([re.compile(r"^(1[5-9]|20)")] * 2)

    def test_traffic_moves_and_versions_are_deleted(self) -> None:
        for name, op in ("m", "Relu"), ("m", "Neg"), ("other", "Abs"):
            self.upload(name, unary(op))
        self.page.goto("/#/models/m/versions")
        self.page.get_by_label("Weight of version 1").fill("90")
        self.page.get_by_label("Slider for version 2").fill("9")
        self.page.get_by_label("Slider for version 2").press("ArrowRight")
        self.press("Apply weights")
        self.sees("shared by weight")
        self.assertEqual(self.api("GET", "/v1/models/m")["weights"], {"1": 90, "2": 10})
        self.check_looks("traffic")

        self.follow("Models")
        self.sees("v1 90%")
        self.check_looks("models")
        self.page.get_by_label("Filter by name").fill("OTH")
        expect(self.page.locator("tbody tr")).to_have_count(1)

        self.page.go_back()
        self.press("Delete")
        self.press("Delete")
        expect(self.page.get_by_role("alert")).to_contain_text("weights")
        self.page.keyboard.press("Escape")
        self.press("Follow the newest version")
        self.sees("go to the newest version")
        self.press("Delete")
        self.press("Delete")
        expect(self.page.get_by_role("group", name="Versions", exact=True).locator("tbody tr")).to_have_count(1)
        model = self.api("GET", "/v1/models/m")
        self.assertEqual((model["versions"], model["weights"]), ([2], {}))
        self.press("Delete this model")
        self.press("Delete")
        expect(self.page.locator("tbody a")).to_have_text(["other"])

    def test_a_plan_is_drawn_by_device_and_order(self) -> None:
        products = [("MatMul", list(pair), f"wide{index}") for index, pair in enumerate(["aa", "ab", "ba"])]
        sums = [("ReduceSum", [f"wide{index}"], f"sum{index}") for index in range(3)]
        last = ("Sum", ["sum0", "sum1", "sum2"], "y")
        square = program(dict.fromkeys("ab", ("FP32", ["n", "n"])), *products, *sums, last)
        self.upload("m", square, order="program", typical_dims={"n": 512}, cpu_ops=["ReduceSum"])
        self.page.goto("/#/models/m/plan")
        self.sees("program peak 3 MiB")
        self.sees("memory peak 1 MiB")
        self.page.get_by_label("n", exact=True).fill("1024")
        self.page.keyboard.press("Enter")
        self.sees("program peak 12 MiB")
        self.page.get_by_role("img", name="Live memory").focus()
        for _ in range(2):
            self.page.keyboard.press("ArrowRight")
        self.sees("Step 2: MatMul on the CPU")
        self.sees("program 8 MiB")

        self.page.get_by_label("Target").select_option("cuda")
        self.sees("Copies between regions")
        steps = self.api("GET", "/v1/models/m/versions/1/plan?target=cuda")["steps"]
        blocks = self.page.locator("rect.block")
        expect(blocks).to_have_count(len(steps))
        colours = blocks.evaluate_all("all => all.map(each => each.style.getPropertyValue('--colour'))")
        self.assertCountEqual(colours, [f"var(--{step['device']})" for step in steps])
        self.check_looks("plan")

    def test_requests_show_in_the_live_figures(self) -> None:
        self.upload("m", unary("Relu"))
        self.page.goto("/#/activity")
        self.sees("No requests yet")
        rate, _, median = (self.page.locator(".tiles dd").nth(index) for index in range(3))
        expect(rate).to_have_text("0")
        for _ in range(20):
            self.api("POST", "/v2/models/m/infer", data=ONE_ROW)
            time.sleep(0.1)
        expect(rate).to_have_text(re.compile(r"[1-9]"))
        expect(median).to_have_text(re.compile(r"\d m?s"))
        self.check_looks("activity")

    def test_the_nodes_are_listed(self) -> None:
        self.page.goto("/#/nodes")
        self.sees("1 live server, 0 with a sidecar")
        (node,) = self.api("GET", "/v1/nodes")["nodes"]
        self.sees(node["id"])
        self.sees(node["devices"][0]["name"])
        self.check_looks("nodes")

    def test_rates_are_summed_over_servers_that_answer_in_turn(self) -> None:
        seconds = itertools.count()

        def reading() -> str:
            second = next(seconds)
            server, count = second % 2, second % 2 * 10**9 + second * 1000
            series = f'millrace_requests_total{{model="m",version="1",status="200"}} {count}'
            return f"millrace_start_time_seconds {server}\nmillrace_store_up 0\n{series}\n"

        self.page.add_init_script(CLOCK_OF_READINGS)
        self.page.route("**/metrics", lambda route: route.fulfill(body=reading()))
        self.page.goto("/#/activity")
        self.sees("The sum over 2 servers")
        self.sees("The database is down")
        self.page.get_by_role("img", name="Requests a second").press("End")
        self.sees("answered 2,000")

    def test_names_and_values_from_programs_stay_exact_text(self) -> None:
        name, size, output = '<b>it\'s</b> & "x"', "<i>n</i>", "<em>" + "long" * 40
        self.upload("m", program({name: ("INT64", [size])}, ("Neg", [name], output)))
        for tab, texts in ("overview", [name, size, output]), ("plan", [output]), ("try", [name, size]):
            self.page.goto(f"/#/models/m/{tab}")
            for text in texts:
                self.sees(text)
            expect(self.page.locator("main :is(b, i, em)")).to_have_count(0)
        self.page.get_by_label("Values").fill("9007199254740993")
        self.press("Send")
        expect(self.page.locator("pre").first).to_have_text("-9007199254740993")
        self.check_looks("odd-names")

    def test_the_samples_suit_each_kind_of_model(self) -> None:
        self.upload("loop", (EXAMPLES / "collatz.json").read_text())
        self.upload("text", program({"x": ("BYTES", [2])}, ("Identity", ["x"], "y")))
        self.upload("flags", program({"x": ("BOOL", [100])}, ("Not", ["x"], "y")))
        total = json.loads(program({"x": ("FP32", [1]), "past": ("FP32", [1])}, ("Add", ["x", "past"], "present")))
        total["ops"].append({"op": "Neg", "inputs": ["present"], "outputs": ["y"]})
        total["outputs"].append("y")
        self.upload("state", json.dumps(total), state=[{"input": "past", "output": "present"}])
        for model, reply in ("loop", "no values"), ("text", '"text", "text"'), ("flags", "false"), ("state", "-1"):
            self.page.goto(f"/#/models/{model}/try")
            expect(self.page.get_by_role("heading", level=1)).to_have_text(model)
            self.press("Send")
            expect(self.page.locator("pre").first).to_contain_text(reply)

    def test_a_missing_model_and_a_stopped_server_are_explained(self) -> None:
        self.page.goto("/#/models/absent")
        self.sees('there is no model "absent"')
        self.check_looks("error")
        self.follow("All models")
        self.sees("Drop a model here")
        self.server.stop()
        expect(self.page.get_by_role("alert")).to_contain_text("did not answer")
