"""The checkpoints that other suites write without PyTorch mean to transformers what they do to the server."""

import transformers
from plain_checkpoints import write_bert, write_llama
from text_case import TextCase, assert_near, encoded
from tiny_models import new_folder
from tiny_tokenizers import TEXTS


class PlainCheckpoints(TextCase):
    def test_bert(self) -> None:
        folder = write_bert(new_folder())
        assert_near(self.embed(self.push(folder)), encoded(folder))

    def test_bert_with_labels(self) -> None:
        folder = write_bert(new_folder(), ["no", "yes"])
        want = transformers.pipeline("text-classification", str(folder), device="cpu")(TEXTS[0], top_k=None)
        self.assert_scored_alike(self.predict(self.push(folder), TEXTS[0])[0], want)
        self.assertEqual(self.version(self.push(write_bert(new_folder(), ["relevance"])))["task"], "rerank")

    def test_llama(self) -> None:
        folder = write_llama(new_folder())
        model, tokenizer = self.push(folder), transformers.AutoTokenizer.from_pretrained(folder)
        self.assertEqual(self.version(model)["task"], "generate")
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "é🙂"}], tokenize=False)
        self.assertEqual(self.tokens(model, chat), [256, *"user\né🙂".encode(), 257, 10])
