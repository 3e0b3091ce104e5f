"""Checks scikit-learn's text pipelines and their Tokenizer against ONNX Runtime.

Usage: compare_vectorizers.py HOST:PORT
TEST_PATTERN_ROUNDS=20 tries twenty times as many random patterns.
"""

import os
import random
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import skl2onnx
from beside_onnxruntime import Array, Case, check_all, onnx_runtime
from onnx import ModelProto, TensorProto, helper
from skl2onnx.common.data_types import StringTensorType
from sklearn import compose, linear_model, naive_bayes, svm
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.pipeline import make_pipeline

RANDOM = random.Random(0)
TOPICS = {
    "food": "bread Soup crème BRÛLÉE Käse süß 寿司 борщ tasty 2_cups",
    "sport": "goal Team Fußball ÉQUIPE match 3-0 相撲 ХОККЕЙ won't 🏆",
    "météo": "rain Snow été ΉΛΙΟΣ İzmir wind 台風 снег -5°C cold",
}
FILLERS = ["the", "and", "a", "of", "is", "The"]
GAPS = [" ", " ", " ", ", ", ". ", "!", "\n", "\t", "  ", "\u00a0", "—", " (", ") "]


def document(topic: str) -> str:
    words = RANDOM.choices(TOPICS[topic].split() + FILLERS, k=RANDOM.randint(2, 12))
    return "".join(word + RANDOM.choice(GAPS) for word in words)


LABELS = list(TOPICS) * 15
DOCUMENTS = np.array([document(topic) for topic in LABELS], object)
REQUESTS = [[*map(document, LABELS[:9]), "", "unseen wörds", "#", "the"], [document("food")], [""], ["?!", " "]]


def without_locale(model: ModelProto) -> bytes:
    """ONNX Runtime's default locale, en_US, is not installed everywhere. This one has the same cases."""
    copy = ModelProto.FromString(model.SerializeToString())
    for node in copy.graph.node:
        if node.op_type == "StringNormalizer":
            node.attribute.append(helper.make_attribute("locale", "C.UTF-8"))
    return bytes(copy.SerializeToString())


def exported(name: str, *steps: Any, shape: tuple[int, ...] = (-1, 1), **options: Any) -> Case:
    model = skl2onnx.convert_sklearn(
        make_pipeline(*steps).fit(DOCUMENTS, LABELS),
        initial_types=[("X", StringTensorType([None, *shape[1:]]))],
        options={id(steps[0]): options} if options else None,
    )
    requests = [{"X": np.array(texts, object).reshape(shape)} for texts in REQUESTS]
    return Case(name, model, requests, holds="Tokenizer TfIdfVectorizer", oracle=onnx_runtime(without_locale(model)))


def pipelines() -> Iterator[Case]:
    logistic, bayes = linear_model.LogisticRegression, naive_bayes.MultinomialNB
    yield exported("counts", CountVectorizer())
    yield exported("counts-bayes", CountVectorizer(), bayes(), shape=(-1,))
    yield exported("cased-binary", CountVectorizer(lowercase=False, binary=True), naive_bayes.BernoulliNB())
    yield exported("two-steps", CountVectorizer(max_features=20), TfidfTransformer(norm="l1"), svm.SVC())
    yield exported("tfidf-logistic", TfidfVectorizer(), logistic())
    yield exported("word-grams", TfidfVectorizer(ngram_range=(1, 3), min_df=2), svm.SVC(kernel="linear"))
    yield exported("only-bigrams", TfidfVectorizer(ngram_range=(2, 2), sublinear_tf=True), bayes())
    yield exported("stop-words", TfidfVectorizer(stop_words="english"), linear_model.SGDClassifier(random_state=0))
    yield exported("characters", TfidfVectorizer(analyzer="char", ngram_range=(1, 3)), logistic())
    yield exported("own-pattern", TfidfVectorizer(token_pattern=r"\b[a-z]{2,}\b|\S+"), logistic())
    yield exported("any-script", TfidfVectorizer(), logistic(), tokenexp=r"[\pL\p{N}_]{2,}")
    yield exported("separators", TfidfVectorizer(), logistic(), separators=[" ", "[.]", r"\!", ",", r"\(", r"\)", "\n"])


def columns() -> Iterator[Case]:
    table = np.stack([DOCUMENTS, DOCUMENTS[::-1]], axis=1)
    each = compose.make_column_transformer((TfidfVectorizer(), 0), (CountVectorizer(ngram_range=(1, 2)), 1))
    pipeline = make_pipeline(each, linear_model.LogisticRegression()).fit(table, LABELS)
    model = skl2onnx.convert_sklearn(pipeline, initial_types=[("X", StringTensorType([None, 2]))])
    yield Case("columns", model, [{"X": table[:5]}, {"X": table[7:8]}], oracle=onnx_runtime(without_locale(model)))


def pattern(depth: int = 2) -> str:
    atoms = r"a b é 語 ab abé - \- \. . \w \W \d \s \S \pL \p{^Latin} [ab] [^a] [a-é] [[:alpha:]] (?i:É) \x61 { a{,2}"
    if depth == 0 or RANDOM.random() < 0.2:
        return RANDOM.choice(atoms.split())
    one, other = pattern(depth - 1), pattern(depth - 1)
    repeat, anchor = (
        RANDOM.choice(["*", "+", "?", "+?", "*?", "{2}", "{1,2}"]),
        RANDOM.choice([r"\b", "^", "$", "(?m:^)"]),
    )
    return RANDOM.choice(
        [one + other, f"{one}|{other}", f"({one}){repeat}", f"(?:{one}|{other})+", anchor + one, one + anchor]
    )


def strings(*shape: int) -> Array:
    texts = ["".join(RANDOM.choices("aaabbéÉ語1 -.\n{,2}", k=RANDOM.randint(0, 12))) for _ in range(np.prod(shape))]
    return np.array(texts, object).reshape(shape)


def tokenizer(output: str) -> Any:
    usual: list[Any] = [{"tokenexp": pattern(3)}, {"separators": [pattern() for _ in range(RANDOM.randint(1, 3))]}]
    attributes = RANDOM.choice(usual * 8 + [{"tokenexp": "."}, {"separators": [""]}, {"separators": ["-", ""]}])
    is_of_characters = attributes in ({"tokenexp": "."}, {"separators": [""]})
    attributes |= {"mark": RANDOM.randint(0, 1), "mincharnum": 1 if is_of_characters else RANDOM.choice([1, 1, 2, 3])}
    return helper.make_node("Tokenizer", ["X"], [output], domain="com.microsoft", pad_value="#", **attributes)


def patterns() -> Iterator[Case]:
    def port(name: str) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.STRING, None)

    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    for turn in range(4 * int(os.environ.get("TEST_PATTERN_ROUNDS", 1))):
        names = [f"y{index}" for index in range(20)]
        graph = helper.make_graph(list(map(tokenizer, names)), "patterns", [port("X")], list(map(port, names)))
        requests = [{"X": x} for x in (strings(20), strings(3, 4), strings(1), np.array(["", ""], object))]
        yield Case(f"patterns-{turn}", helper.make_model(graph, opset_imports=opsets, ir_version=10), requests)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    check_all(sys.argv[1], [pipelines, columns, patterns])
