"""Classes and tags against transformers' pipelines, and answers against a search of every span."""

import warnings
from pathlib import Path
from typing import Any

import tiny_tokenizers
import torch
import transformers
from text_case import TextCase
from tiny_models import MAX_TOKENS, checkpoint, classifier, edit, reranker, tagger, with_bare_vocabulary
from tiny_tokenizers import LONG, SENTENCES, TEXTS

LABELS = "bad", "fair", "très bon"
STRATEGIES = "none", "simple", "first", "average", "max"
TAGGED = ["🙂 Anna Webering 🙂🙂 sold Zoë's grains", "北京, Londoner  and\nParis.", *TEXTS[:2]]
QUESTION, CONTEXT = "What turns?", "🙂 Zoë opens the gates, and watering turns the wheel in Paris."


class Classes(TextCase):
    def check(self, folder: Path, model: str, inputs: list[Any] = TEXTS, **parameters: Any) -> None:
        oracle = transformers.pipeline("text-classification", str(folder), device="cpu")
        wanted = oracle(inputs, **{"top_k": None} | parameters)
        for got, want in zip(self.predict(model, inputs, **parameters), wanted, strict=True):
            self.assert_scored_alike(got, want)

    def test_problem_types(self) -> None:
        for kind in None, "single_label_classification", "multi_label_classification", "regression":
            with self.subTest(kind):
                folder = classifier(*LABELS, problem_type=kind)
                self.check(folder, self.push(folder))

    def test_one_label_gets_a_sigmoid(self) -> None:
        folder = reranker()
        self.check(folder, self.push(folder, task="classify"))

    def test_labels_that_have_no_names_or_more_than_one_digit(self) -> None:
        unnamed = checkpoint("distilbert", "SequenceClassification")
        for folder in unnamed, classifier(*"abcdefghijkl", family="roberta"):
            self.check(folder, self.push(folder))

    def test_parameters(self) -> None:
        folder = classifier(*LABELS)
        model = self.push(folder)
        for function, top_k in ("sigmoid", 1), ("softmax", 2), ("none", 99):
            with self.subTest(function):
                self.check(folder, model, function_to_apply=function, top_k=top_k)
        self.check(folder, model, [LONG], truncation=True)
        self.assert_too_long(self.try_predict(model, ["mill", LONG]), r"inputs\[1\]")

    def test_pairs(self) -> None:
        folder = classifier(*LABELS)
        model, pairs = self.push(folder), [{"text": SENTENCES[0], "text_pair": text} for text in (TEXTS[0], LONG)]
        self.check(folder, model, pairs, truncation=True)
        self.assertEqual(self.predict(model, [[SENTENCES[0], TEXTS[0]]]), self.predict(model, pairs[0]))

    def test_one_text_gets_a_list_of_one_list(self) -> None:
        model = self.push(classifier(*LABELS))
        self.assertEqual(self.predict(model, TEXTS[0]), self.predict(model, TEXTS)[:1])


class Tags(TextCase):
    def check(self, folder: Path, texts: list[str] = TAGGED, **settings: Any) -> None:
        self.enterContext(warnings.catch_warnings(action="ignore"))
        model, oracle = self.push(folder, **settings), transformers.pipeline("ner", str(folder), device="cpu")
        for strategy in STRATEGIES:
            with self.subTest(strategy):
                parameters = {"aggregation_strategy": strategy, "ignore_labels": []}
                for got, want in zip(
                    self.predict(model, texts, **parameters), oracle(texts, **parameters), strict=True
                ):
                    self.assert_scored_alike(got, want)

    def test_word_pieces(self) -> None:
        self.check(tagger())

    def test_cased_word_pieces_from_a_bare_vocabulary(self) -> None:
        self.check(with_bare_vocabulary(tagger(tokenizer=tiny_tokenizers.word_piece(do_lower_case=False))))

    def test_bytes(self) -> None:
        self.check(tagger("roberta"))

    def test_bytes_from_a_bare_vocabulary_with_a_space_in_front(self) -> None:
        folder = tagger("roberta", tokenizer=tiny_tokenizers.roberta_bytes(add_prefix_space=True))
        self.check(with_bare_vocabulary(folder), [f"So {text}" for text in TAGGED])

    def test_bytes_whose_offsets_keep_their_spaces(self) -> None:
        self.check(tagger("roberta", tokenizer=tiny_tokenizers.roberta_bytes(trim_offsets=False)))

    def test_unigrams(self) -> None:
        self.check(tagger("xlm-roberta"))

    def test_labels_of_other_schemes(self) -> None:
        self.check(tagger(tags=["NOUN", "S-LOC", "B-WORK-OF-ART", "I-WORK-OF-ART"]))

    def test_special_tokens_in_the_text_and_a_text_with_no_others(self) -> None:
        self.check(tagger(), ["Anna [SEP] in [MASK] Paris", " "])

    def test_offsets_are_the_whole_texts_when_its_start_is_cut(self) -> None:
        folder = tagger()
        edit(folder / "tokenizer_config.json", truncation_side="left")
        self.check(folder, ["🙂 é " + LONG], truncate=True)
        model, start = self.push(folder, truncate=True), "🙂" + " " * 66000
        near, far = (self.predict(model, text, ignore_labels=[]) for text in (LONG, start + LONG))
        self.assertEqual(far, [it | {"start": it["start"] + len(start), "end": it["end"] + len(start)} for it in near])

    def test_by_default_tokens_are_grouped_and_o_is_left_out(self) -> None:
        model, text = self.push(tagger(tags=["I-PER", "O", "B-PER"])), " ".join(SENTENCES[:3])
        whole = self.predict(model, text, aggregation_strategy="simple", ignore_labels=[])
        self.assertLess({"O"}, {entity["entity_group"] for entity in whole})
        self.assertEqual(self.predict(model, text), [entity for entity in whole if entity["entity_group"] != "O"])


def every_answer(folder: Path, context: str = CONTEXT, longest: int = 15, empty: bool = False) -> list[dict[str, Any]]:
    """The best first. The probabilities are shared by the context's tokens and the first, which stands for none."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pair = tokenizer(QUESTION, context, truncation="only_second", return_tensors="pt")
    with torch.no_grad():
        logits = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)(**pair)
    tokens = [token for token, text in enumerate(pair.sequence_ids()) if text == 1]
    starts, ends = (side[0, [0, *tokens]].softmax(0).tolist() for side in (logits.start_logits, logits.end_logits))
    spans = [(starts[0] * ends[0], 0, 0)] if empty else []
    for first in range(len(tokens)):
        for last in range(first, min(first + longest, len(tokens))):
            start, end = pair.token_to_chars(tokens[first]).start, pair.token_to_chars(tokens[last]).end
            spans.append((starts[first + 1] * ends[last + 1], start, end))
    best = sorted(spans, reverse=True)
    return [{"answer": context[start:end], "score": score, "start": start, "end": end} for score, start, end in best]


class Answers(TextCase):
    def ask(self, model: str, context: str = CONTEXT, **parameters: Any) -> Any:
        return self.predict(model, {"question": QUESTION, "context": context}, **parameters)

    def test_the_best_spans(self) -> None:
        for family in "bert", "roberta", "xlm-roberta":
            with self.subTest(family):
                folder = checkpoint(family, "QuestionAnswering")
                model, want = self.push(folder), every_answer(folder)
                self.assert_scored_alike([self.ask(model)], want[:1])
                self.assert_scored_alike(self.ask(model, top_k=8), want[:8])
                self.assertEqual(len(self.ask(model, top_k=1000)), len(want))

    def test_max_answer_len_and_the_empty_answer(self) -> None:
        folder = checkpoint("bert", "QuestionAnswering")
        got = self.ask(self.push(folder), top_k=99, max_answer_len=1, handle_impossible_answer=True)
        self.assert_scored_alike(got, every_answer(folder, longest=1, empty=True))

    def test_align_to_words(self) -> None:
        model = self.push(checkpoint("bert", "QuestionAnswering"))
        answers = self.ask(model, "watering gates", top_k=9, max_answer_len=1, align_to_words=True)
        self.assertEqual(
            {(it["answer"], it["start"], it["end"]) for it in answers}, {("watering", 0, 8), ("gates", 9, 14)}
        )

    def test_only_the_context_is_cut(self) -> None:
        folder = checkpoint("bert", "QuestionAnswering")
        model = self.push(folder)
        self.assert_scored_alike(self.ask(model, LONG, truncate=True, top_k=3), every_answer(folder, LONG)[:3])
        self.assert_too_long(self.try_predict(model, {"question": QUESTION, "context": LONG}), f"limit is {MAX_TOKENS}")
        reply = self.try_predict(model, {"question": LONG, "context": "mill"}, truncate=True)
        self.assert_too_long(reply, f"limit is {MAX_TOKENS}")

    def test_a_list_of_questions_and_an_empty_context(self) -> None:
        model = self.push(checkpoint("bert", "QuestionAnswering"))
        first, second = self.predict(model, [{"question": QUESTION, "context": text} for text in (CONTEXT, "")])
        self.assertEqual(first, self.ask(model))
        self.assertEqual((second["answer"], second["start"], second["end"]), ("", 0, 0))
