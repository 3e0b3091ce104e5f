"""OpenAI's, Cohere's, Hugging Face's and LangChain's clients, as they are, against a server that needs a key."""

from typing import Any

import cohere
import huggingface_hub
import numpy as np
import openai
from langchain_openai import OpenAIEmbeddings
from sentence_transformers.sentence_transformer.modules import Pooling
from served import ADMIN_KEY, echo
from text_case import TextCase, assert_near, encoded, unit
from tiny_models import WIDTH, checkpoint, classifier, reranker, sentence_model, tagger
from tiny_tokenizers import LONG, SENTENCES, TEXTS


class OpenAi(TextCase):
    admin_key = ADMIN_KEY

    def client(self, key: str = ADMIN_KEY) -> Any:
        return self.enterContext(openai.OpenAI(base_url=f"http://{self.server.address}/v1", api_key=key))

    def test_embeddings_in_base64_and_as_floats(self) -> None:
        folder = checkpoint()
        model, create = self.push(folder), self.client().embeddings.create
        packed = [item.embedding for item in create(model=f"owner/{model}", input=TEXTS).data]
        plain = [item.embedding for item in create(model=model, input=TEXTS, encoding_format="float").data]
        np.testing.assert_array_equal(np.array(packed, np.float32), np.array(plain, np.float32))
        assert_near(packed, encoded(folder))
        short = create(model=f"{model}:1", input="mill", dimensions=4)
        self.assertEqual((short.model, len(short.data[0].embedding), short.usage.total_tokens), (model, 4, 3))

    def test_models_are_listed_past_the_first_page(self) -> None:
        names = [f"listed-{number:03}" for number in range(101)]
        for name in names:
            self.call("POST", f"/v1/models/{name}/versions", echo()).json()
        models = self.client().models
        self.assertEqual([model.id for model in models.list() if model.id.startswith("listed-")], names)
        found = models.retrieve(f"owner/{names[0]}")
        self.assertEqual((found.id, found.object, found.owned_by), (names[0], "model", "millrace"))
        self.assertGreater(found.created, 1_600_000_000)
        with self.assertRaises(openai.NotFoundError):
            models.retrieve("owner/absent")

    def test_errors_keep_their_class_code_and_message(self) -> None:
        model = self.push(checkpoint())
        other = self.call("POST", "/v1/keys", {"name": "other", "role": "infer", "models": ["other"]}).json()["key"]
        cases: list[tuple[str, dict[str, Any], Any, str, str | None, str]] = [
            (ADMIN_KEY, {"input": ["a", LONG]}, openai.BadRequestError, "context_length_exceeded", "input[1]", "limit"),
            (ADMIN_KEY, {"dimensions": 99}, openai.BadRequestError, "invalid_request", "dimensions", "99"),
            (ADMIN_KEY, {"model": "absent"}, openai.NotFoundError, "not_found", None, "absent"),
            ("not-a-key", {}, openai.AuthenticationError, "unauthenticated", None, "key"),
            (other, {}, openai.PermissionDeniedError, "forbidden", None, model),
        ]
        for key, fields, kind, code, param, words in cases:
            with self.subTest(code):
                with self.assertRaises(kind) as caught:
                    self.client(key).embeddings.create(**{"model": model, "input": "mill"} | fields)
                self.assertEqual((caught.exception.code, caught.exception.param), (code, param))
                self.assertRegex(caught.exception.type, "_error$")
                self.assertIn(words, caught.exception.body["message"])

    def test_langchain(self) -> None:
        folder = checkpoint()
        model, url = self.push(folder), f"http://{self.server.address}/v1"
        client = OpenAIEmbeddings(model=model, base_url=url, api_key=ADMIN_KEY, check_embedding_ctx_length=False)
        want = encoded(folder)
        assert_near(client.embed_documents(TEXTS), want)
        assert_near(client.embed_query(TEXTS[0]), want[0])
        # What it sends by default, for which it would download a vocabulary.
        for ids in [[15339, 1917]], [15339, 1917]:
            with self.assertRaisesRegex(openai.BadRequestError, "check_embedding_ctx_length=False.*/v2"):
                self.client().embeddings.create(model=model, input=ids)


class Cohere(TextCase):
    admin_key = ADMIN_KEY

    def test_both_clients_rerank(self) -> None:
        model, url = self.push(reranker()), f"http://{self.server.address}"
        results = self.try_rerank(model, "mill", SENTENCES).json()["results"]
        want = [(result["index"], result["relevance_score"]) for result in results[:3]]
        first, second = cohere.Client(ADMIN_KEY, base_url=url), cohere.ClientV2(ADMIN_KEY, base_url=url)
        mixed = [{"text": SENTENCES[0]}, *SENTENCES[1:]]
        old = first.rerank(model=model, query="mill", documents=mixed, top_n=3, return_documents=True)
        new = second.rerank(model=model, query="mill", documents=SENTENCES, top_n=3, max_tokens_per_doc=4096)
        for reply in old, new:
            self.assertEqual([(result.index, result.relevance_score) for result in reply.results], want)
        self.assertEqual([result.document.text for result in old.results], [SENTENCES[index] for index, _ in want])
        with self.assertRaisesRegex(cohere.BadRequestError, "context_length_exceeded"):
            second.rerank(model=model, query="mill", documents=[LONG])
        with self.assertRaisesRegex(cohere.NotFoundError, "absent"):
            second.rerank(model="absent", query="mill", documents=SENTENCES)


class HuggingFace(TextCase):
    admin_key = ADMIN_KEY

    def client(self, model: str) -> Any:
        url = f"http://{self.server.address}/v1/models/{model}/predict"
        return self.enterContext(huggingface_hub.InferenceClient(model=url, token=ADMIN_KEY))

    def test_feature_extraction_and_sentence_similarity(self) -> None:
        folder = sentence_model(Pooling(WIDTH), prompts={"query": "query: "})
        client, want = self.client(self.push(folder)), encoded(folder)
        assert_near(client.feature_extraction(TEXTS[0]), want[:1])
        got = client.feature_extraction(LONG, normalize=True, prompt_name="query", truncate=True, dimensions=5)
        assert_near(got, unit(encoded(folder, [LONG], prompt_name="query")[:, :5]))
        assert_near(client.sentence_similarity(TEXTS[0], TEXTS[1:]), unit(want[1:]) @ unit(want[0]))
        with self.assertRaisesRegex(huggingface_hub.errors.BadRequestError, "context_length_exceeded"):
            client.feature_extraction(LONG)

    def test_text_classification(self) -> None:
        model = self.push(classifier("no", "yes", "maybe"))
        got = self.client(model).text_classification(TEXTS[0], top_k=2, function_to_apply="sigmoid")
        want = self.predict(model, TEXTS[0], function_to_apply="sigmoid")[0][:2]
        self.assertEqual([{"label": each.label, "score": each.score} for each in got], want)

    def test_token_classification(self) -> None:
        model = self.push(tagger())
        got = self.client(model).token_classification(TEXTS[2], aggregation_strategy="first", ignore_labels=["LOC"])
        want = self.predict(model, TEXTS[2], aggregation_strategy="first", ignore_labels=["LOC"])
        self.assertEqual([{key: getattr(each, key) for key in want[0]} for each in got], want)

    def test_question_answering(self) -> None:
        model, asked = self.push(checkpoint("bert", "QuestionAnswering")), {"question": "Who?", "context": SENTENCES[1]}
        want, client = self.predict(model, asked, top_k=2), self.client(model)
        got = [client.question_answering(**asked), *client.question_answering(**asked, top_k=2)]
        self.assertEqual([{key: getattr(each, key) for key in want[0]} for each in got], [want[0], *want])
