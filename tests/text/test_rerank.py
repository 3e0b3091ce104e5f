"""Reranking, against sentence-transformers' CrossEncoder."""

from pathlib import Path
from typing import Any

import tiny_tokenizers
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from text_case import TextCase, assert_near
from tiny_models import MAX_TOKENS, WIDTH, checkpoint, edit, new_folder, reranker, shaken, with_bare_vocabulary
from tiny_tokenizers import LONG, SENTENCES, TEXTS

QUERY = "What turns the wheel?"
DOCUMENTS = [*SENTENCES[:3], *TEXTS[:2], ""]


def relevance(folder: Path, query: str = QUERY, documents: list[str] = DOCUMENTS, side: str = "right") -> Any:
    oracle = CrossEncoder(str(folder), device="cpu")
    oracle.tokenizer.truncation_side = side
    return oracle.predict([(query, document) for document in documents], activation_fn=torch.nn.Sigmoid())


def saved(model: Any) -> Path:
    folder = new_folder()
    model.save(str(folder), create_model_card=False)
    return folder


class Reranking(TextCase):
    def scores(self, model: str, query: str = QUERY, documents: list[str] = DOCUMENTS, **fields: Any) -> list[float]:
        """In the documents' order."""
        results = self.try_rerank(model, query, documents, **fields).json()["results"]
        ranked = [result["relevance_score"] for result in results]
        self.assertEqual(ranked, sorted(ranked, reverse=True))
        return [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]

    def check(self, folder: Path) -> None:
        model = self.push(folder)
        self.assertEqual(self.version(model)["task"], "rerank")
        assert_near(self.scores(model), relevance(folder))

    def test_each_family_joins_a_pair_and_gives_it_types_in_its_own_way(self) -> None:
        for family in "bert", "mpnet", "roberta", "xlm-roberta":
            with self.subTest(family):
                self.check(reranker(family))

    def test_pairs_from_a_bare_vocabulary(self) -> None:
        for family in "bert", "mpnet", "roberta":
            with self.subTest(family):
                self.check(with_bare_vocabulary(reranker(family)))

    def test_a_tokeniser_may_withhold_token_types(self) -> None:
        folder = reranker()
        edit(folder / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
        self.check(folder)

    def test_a_tokeniser_of_no_familys_class(self) -> None:
        folder = reranker()
        edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
        self.check(folder)

    def test_a_saved_cross_encoder_gets_a_sigmoid_whatever_it_names(self) -> None:
        self.check(saved(CrossEncoder(str(reranker()), activation_fn=torch.nn.Identity())))

    def test_a_cross_encoder_with_a_prompt(self) -> None:
        self.check(saved(CrossEncoder(str(reranker()), prompts={"query": "query: "}, default_prompt_name="query")))

    def test_a_cross_encoder_of_modules(self) -> None:
        head = shaken(Dense(WIDTH, 1, activation_function=None, module_output_name="scores"))
        self.check(saved(CrossEncoder(modules=[Transformer(str(checkpoint())), Pooling(WIDTH, "cls"), head])))

    def test_a_pair_loses_tokens_from_its_longer_text(self) -> None:
        folder, documents = reranker(), [LONG, "mill", LONG[:120], LONG[5:]]
        model = self.push(folder)
        for side in "right", "left":
            for query in QUERY, LONG:
                with self.subTest(side=side, query=len(query)):
                    got = self.scores(model, query, documents, truncate=True, truncation_direction=side)
                    assert_near(got, relevance(folder, query, documents, side))
        length = len(tiny_tokenizers.word_piece().encode(QUERY, LONG))
        reply = self.try_rerank(model, QUERY, ["mill", LONG])
        self.assert_too_long(reply, rf"documents\[1\].* {length} tokens.* {MAX_TOKENS}\b")

    def test_max_tokens_per_doc_cuts_only_the_documents(self) -> None:
        folder = reranker()
        got = self.scores(self.push(folder), QUERY, [LONG, "mill", LONG * 500], max_tokens_per_doc=3)
        assert_near(got, relevance(folder, QUERY, ["The miller opens", "mill", "The miller opens"]))

    def test_top_n_and_return_documents(self) -> None:
        model = self.push(reranker())
        whole = self.try_rerank(model, QUERY, DOCUMENTS, top_n=99).json()
        self.assertEqual([set(result) for result in whole["results"]], [{"index", "relevance_score"}] * len(DOCUMENTS))
        mixed = [{"text": text, "title": "x"} if place % 2 else text for place, text in enumerate(DOCUMENTS)]
        best = self.try_rerank(model, QUERY, mixed, top_n=2, return_documents=True).json()
        want = [result | {"document": {"text": DOCUMENTS[result["index"]]}} for result in whole["results"][:2]]
        self.assertEqual(best["results"], want)
        pairs = tiny_tokenizers.word_piece()([QUERY] * len(DOCUMENTS), DOCUMENTS).input_ids
        self.assertEqual(best["usage"]["total_tokens"], sum(map(len, pairs)))

    def test_equal_documents_keep_their_order(self) -> None:
        results = self.try_rerank(self.push(reranker()), QUERY, ["mill"] * 40).json()["results"]
        self.assertEqual([result["index"] for result in results], list(range(40)))
