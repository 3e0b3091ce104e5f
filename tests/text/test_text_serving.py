"""Keys, traffic weights, queues, deadlines, metrics and the store hold for text as they do for tensors."""

import http.client
import json
import select
import shutil
from pathlib import Path

import numpy as np
import onnx
import openai
from client import Message
from sentence_transformers.sentence_transformer.modules import Dense, Pooling
from served import ADMIN_KEY, call
from text_case import TextCase, assert_near, encoded
from tiny_models import WIDTH, checkpoint, classifier, reranker, sentence_model, tagger
from tiny_tokenizers import SENTENCES, TEXTS
from waiting import PATIENCE, eventually

ENDLESS = """
<ir_version: 10, opset_import: ["" : 21]>
endless (int64[batch, sequence] input_ids) => (float[batch, sequence, 1] last_hidden_state)
<int64 turns = {1000000000000000}, int64[1] last = {2}> {
    ids = Cast<to = 1>(input_ids)
    first = Unsqueeze(ids, last)
    last_hidden_state = Loop(turns, "", first)
    <body = turn (int64 count, bool go, float[b, s, 1] x) => (bool on, float[b, s, 1] y) {
        on = Identity(go)
        y = Sin(x)
    }>
}
"""


def endless() -> Path:
    """An embedder that never answers."""
    path = checkpoint() / "model.onnx"
    onnx.save(onnx.parser.parse_model(ENDLESS), path)
    return path


class Keys(TextCase):
    admin_key = ADMIN_KEY

    def test_a_key_reaches_only_its_models_however_they_are_named(self) -> None:
        for owner in "ours", "theirs":
            self.push(checkpoint(), f"{owner}-embed")
            self.push(reranker(), f"{owner}-rerank")
        key = self.call("POST", "/v1/keys", {"name": "ours", "role": "infer", "models": ["ours-*"]}).json()["key"]
        for form in "{}", "{}:1", "owner/{}", "ours-embed/{}:1", "theirs-embed/{}:latest":
            for owner, status in ("ours", 200), ("theirs", 403), ("absent", 403):
                embed, rerank = form.format(f"{owner}-embed"), form.format(f"{owner}-rerank")
                in_path = f"/v1/models/{embed.replace('/', '%2F')}"
                for path, body in {
                    "/v1/embeddings": {"model": embed, "input": "mill"},
                    "/v1/rerank": {"model": rerank, "query": "mill", "documents": ["mill"]},
                    "/v2/rerank": {"model": rerank, "query": "mill", "documents": ["mill"]},
                    f"{in_path}/predict": {"inputs": "mill"},
                    f"{in_path}/tokenize": {"text": "mill"},
                }.items():
                    with self.subTest(path=path, model=embed):
                        self.assertEqual(self.call("POST", path, body, key).status, status)
                        self.assertEqual(call(self.server, "POST", path, body).status, 401)
                self.assertEqual(self.call("GET", in_path.split(":")[0], key=key).status, status)
        listed = self.call("GET", "/v1/models", key=key).json()["data"]
        self.assertEqual([model["id"] for model in listed], ["ours-embed", "ours-rerank"])


class Serving(TextCase):
    def test_traffic_weights_choose_one_version_for_a_whole_request(self) -> None:
        model = self.push(checkpoint())
        self.push(checkpoint(seed=1), model)
        first, second = (self.embed(f"{model}:{number}").tobytes() for number in (1, 2))
        self.assertNotEqual(first, second)
        eventually(lambda: self.embed(model).tobytes() == second, "the newest answered")
        self.call("PUT", f"/v1/models/{model}/traffic", {"weights": {"1": 1}}).json()
        eventually(lambda: self.embed(model).tobytes() == first, "the pinned version answered")
        self.call("PUT", f"/v1/models/{model}/traffic", {"weights": {"1": 1, "2": 1}}).json()
        eventually(lambda: self.embed(model).tobytes() == second, "the traffic was shared")
        self.assertEqual({self.embed(model).tobytes() for _ in range(40)}, {first, second})
        self.assert_refused(self.try_embed(f"{model}:3"), "3", 404, "not_found")

    def test_the_most_inputs_take_one_place_in_the_queue(self) -> None:
        model = self.push(checkpoint(), max_queue=1)
        vectors = self.embed(model, ["mill", "wheel"] * 1024)
        np.testing.assert_array_equal(vectors, np.tile(self.embed(model, ["mill", "wheel"]), (1024, 1)))

    def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(self) -> None:
        model = self.push(endless(), max_queue=1, max_batch_requests=1)
        connections = [http.client.HTTPConnection(self.server.address, timeout=PATIENCE) for _ in range(2)]
        for connection in connections:
            self.addCleanup(connection.close)
            connection.request("POST", "/v1/embeddings", json.dumps({"model": model, "input": ["mill"] * 50}))
        answered = select.select([connection.sock for connection in connections], [], [], PATIENCE)[0]
        (refusal,) = (connection.getresponse() for connection in connections if connection.sock in answered)
        self.assertEqual((refusal.status, json.load(refusal)["error"]["type"]), (429, "rate_limit_error"))
        for connection in connections:
            connection.close()
        eventually(
            lambda: self.call("POST", f"/v1/models/{model}/tokenize", {"text": "a"}).status == 200, "it had room"
        )

    def test_the_deadline_is_not_waited_for_again(self) -> None:
        self.use_own_server("--request-timeout", "100ms")
        model = self.push(endless())
        client = self.enterContext(openai.OpenAI(base_url=f"http://{self.server.address}/v1", api_key="none"))
        with self.assertRaises(openai.InternalServerError) as caught:
            client.embeddings.create(model=model, input=TEXTS)
        self.assertEqual((caught.exception.status_code, caught.exception.code), (504, "deadline_exceeded"))
        self.assertEqual(caught.exception.response.headers["x-should-retry"], "false")
        self.assertEqual(self.server.metric("millrace_requests_total", 'status="504"'), 1)
        self.assert_refused(self.try_predict(model, "mill"), "request-timeout", 504, "deadline_exceeded")

    def test_metrics_count_requests_and_not_their_inputs(self) -> None:
        self.use_own_server()
        model = self.push(checkpoint())
        self.assertGreater(self.try_embed(model).run_seconds(), 0)
        self.predict(model, TEXTS)
        self.assert_refused(self.try_embed(model, []), "input")
        for status, count in (200, 2), (400, 1):
            self.assertEqual(self.server.metric("millrace_requests_total", f'status="{status}"'), count)
        eventually(lambda: self.server.metric("millrace_request_duration_seconds_count", model) == 3, "all were timed")
        self.assertEqual(self.server.metric("millrace_batch_size_sum", model), 2 * len(TEXTS))

    def test_an_input_has_the_same_bits_in_any_company(self) -> None:
        texts = [*TEXTS, *SENTENCES]
        modes = ["mean", "max", "weightedmean", "lasttoken"]
        for kind, folder in {
            "encoder": sentence_model(Pooling(WIDTH, modes), Dense(4 * WIDTH, 9)),
            "decoder": sentence_model(Pooling(WIDTH, modes), body=checkpoint("llama")),
            "classifier": classifier("no", "yes"),
            "tagger": tagger(),
        }.items():
            with self.subTest(kind):
                model = self.push(folder)
                alone = [self.predict(model, [text])[0] for text in texts]
                bodies: list[Message] = [
                    (json.dumps({"inputs": texts[turn:] + texts[:turn]}).encode(), {}) for turn in range(4)
                ]
                for turn, reply in enumerate(self.server.exchange("POST", f"/v1/models/{model}/predict", bodies)):
                    self.assertEqual(reply.json(), alone[turn:] + alone[:turn])

    def test_a_restart_needs_no_files(self) -> None:
        folder = sentence_model(Pooling(WIDTH), Dense(WIDTH, 5), prompts={"query": "query: "})
        self.use_own_server(f"served={folder}")
        before = self.embed("served", prompt_name="query")
        assert_near(before, encoded(folder, prompt_name="query"))
        self.server.stop()
        shutil.rmtree(folder)
        self.server.command.remove(f"served={folder}")
        self.server.start()
        np.testing.assert_array_equal(self.embed("served", prompt_name="query"), before)

    def test_a_replica_needs_only_the_store(self) -> None:
        self.use_own_server()
        model, first = self.push(sentence_model(Pooling(WIDTH), Dense(WIDTH, 5)), pooling="cls"), self.server
        before = self.embed(model)
        first.stop()
        self.use_own_server("--threads", "1")
        self.server.stop()
        shutil.rmtree(self.server.folder / "data")
        (self.server.folder / "data").mkdir()
        for path in (first.folder / "data").glob("millrace.db*"):
            shutil.copy(path, self.server.folder / "data")
        self.server.start()
        np.testing.assert_array_equal(self.embed(model), before)
