"""The Grafana dashboard's queries, in a real Prometheus that scrapes a real server with a monitor key."""

import json
import math
import re
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from string import Template
from typing import Any

import served
from plain_checkpoints import write_llama
from waiting import PATIENCE, eventually

DASHBOARD = json.loads((served.ROOT / "docker/grafana/dashboard.json").read_text())
# What Grafana would put in. The ranges hold the whole test, however slowly it runs.
VARIABLES = {"model": "chat.bot", "__rate_interval": "1h", "__range": "1h"}
ODD_NAME = 'a \\ "b",model="x"} 1'

Series = list[tuple[dict[str, str], float]]


class Dashboard(served.Served):
    def setUp(self) -> None:
        self.server = self.start("--device", "cpu", "--admin-key", served.ADMIN_KEY)
        # A scrape that times out makes every series stale, so queries ask about one that did not.
        self.moment: dict[str, float] = {}

    def post(self, path: str, body: Any, key: str = served.ADMIN_KEY) -> Any:
        return served.call(self.server, "POST", path, body, served.bearer(key))

    def make_key(self, name: str, role: str) -> str:
        return str(self.post("/v1/keys", {"name": name, "role": role}).json()["key"])

    def push_version(self, says: str) -> None:
        folder = write_llama(self.server.folder / says, [says], ends=False)
        command = [self.server.command[0], "push", f"chat.bot={folder}", "--url", f"http://{self.server.address}"]
        env = self.server.env | {"MILLRACE_KEY": served.ADMIN_KEY}
        subprocess.run(command, capture_output=True, env=env, timeout=PATIENCE, check=True)

    def start_prometheus(self) -> None:
        job = {
            "job_name": "millrace",
            "scrape_interval": "1s",
            "authorization": {"credentials": self.make_key("prometheus", "monitor")},
            "static_configs": [{"targets": [self.server.address]}],
        }
        config, log = self.server.folder / "prometheus.yml", self.server.folder / "prometheus.log"
        config.write_text(json.dumps({"scrape_configs": [job]}))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={self.server.folder / 'series'}"]
        with log.open("wb") as output:
            process = subprocess.Popen(["prometheus", *flags, "--web.listen-address=127.0.0.1:0"], stderr=output)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        eventually(lambda: process.poll() is not None or "Server is ready" in log.read_text(), "Prometheus started")
        self.assertIsNone(process.poll(), log.read_text())
        self.prometheus = re.findall(r'"Listening on".* address=(\S+)', log.read_text())[0]

    def query(self, expression: str) -> Series:
        form = urllib.parse.urlencode({"query": Template(expression).substitute(VARIABLES), **self.moment}).encode()
        try:
            with urllib.request.urlopen(f"http://{self.prometheus}/api/v1/query", form, PATIENCE) as reply:
                return [(each["metric"], float(each["value"][1])) for each in json.load(reply)["data"]["result"]]
        except urllib.error.HTTPError as refusal:
            self.fail(f"{expression}: {refusal.read().decode()}")

    def send_round(self, key: str, total: int) -> None:
        """Six requests for version 1, and two for version 2, of which one fails. Then it waits for a scrape."""
        for version, temperature, status in [*[(1, 0, 200)] * 6, (2, 0, 200), (2, -1, 400)]:
            body = {"model": f"chat.bot:{version}", "prompt": "mill " * 8, "max_tokens": 12, "temperature": temperature}
            self.assertEqual(self.post("/v1/completions", body, key).status, status)
        self.moment = {}

        def has_come() -> bool:
            scrapes = self.query(f"max(timestamp(millrace_requests_total)) and sum(millrace_requests_total) == {total}")
            self.moment = {"time": scrapes[0][1]} if scrapes else {}
            return bool(scrapes)

        eventually(has_come, "a scrape came", pause=0.2)

    def test_every_query_gives_data_and_the_versions_are_told_apart(self) -> None:
        self.start_prometheus()
        for says in "old", "new":
            self.push_version(says)
        key = self.make_key(ODD_NAME, "infer")
        # Series appear with their first request, and a rate needs two samples.
        for total in 8, 16:
            self.send_round(key, total)

        first_queries: dict[str, Series] = {}
        for panel in DASHBOARD["panels"]:
            for target in panel.get("targets", []):
                with self.subTest(panel=panel["title"], query=target["refId"]):
                    self.assertEqual(panel["datasource"]["uid"], "${datasource}")
                    series = self.query(target["expr"])
                    first_queries.setdefault(panel["title"], series)
                    self.assertTrue(series)
                    # A server drafts tokens only if its own timings say that it pays.
                    if "drafted_tokens" not in target["expr"]:
                        self.assertTrue(all(math.isfinite(value) for _, value in series), series)
                    for label in re.findall(r"{{(\w+)}}", target.get("legendFormat", "")):
                        self.assertTrue(all(label in labels for labels, _ in series), label)

        def by(label: str, title: str) -> dict[str, float]:
            return {labels[label]: value for labels, value in first_queries[title]}

        errors, shares = by("version", "Errors"), by("version", "Share of traffic")
        self.assertEqual(errors["1"], 0)
        self.assertTrue(0 < errors["2"] < 1, errors)
        self.assertGreater(shares["1"], shares["2"])
        self.assertAlmostEqual(sum(shares.values()), 1)
        self.assertGreater(by("key", "Tokens a minute")[ODD_NAME], 0)

        (choice,) = (each["query"] for each in DASHBOARD["templating"]["list"] if each["name"] == "model")
        metric, label = re.findall(r"label_values\((\w+), (\w+)\)", choice)[0]
        self.assertEqual([labels[label] for labels, _ in self.query(metric)], [VARIABLES["model"]])
