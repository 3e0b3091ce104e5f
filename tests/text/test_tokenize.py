"""A tokeniser's files in their old and new forms, against transformers' reading of them."""

import json
from pathlib import Path

import tiny_tokenizers
import transformers
from text_case import TextCase, assert_near, encoded
from tiny_models import checkpoint, edit, with_bare_vocabulary
from tiny_tokenizers import LONG, TEXTS

ODD_TEXTS = [
    *TEXTS,
    LONG,
    "",
    # Releases of transformers differ on whether <mask> takes the space before it.
    "a [MASK] b<mask> c [SEP]</s><|endoftext|>",
    "nul\0 bell\a zero\u200bwidth no\u00a0break e\u0301",
    "x" * 101,
    "Millrace [E1] millrace",
]


class Tokenizers(TextCase):
    def check(self, folder: Path) -> str:
        model, oracle = self.push(folder), transformers.AutoTokenizer.from_pretrained(folder)
        for text in ODD_TEXTS:
            self.assertEqual(self.tokens(model, text), oracle.encode(text), repr(text))
        bare = self.tokens(model, TEXTS[0], add_special_tokens=False)
        self.assertEqual(bare, oracle.encode(TEXTS[0], add_special_tokens=False))
        return model

    def test_tokenizer_json(self) -> None:
        for family in "bert", "mpnet", "roberta", "gpt2", "llama":
            with self.subTest(family):
                self.check(checkpoint(family))

    def test_a_bare_vocabulary(self) -> None:
        for family in "bert", "mpnet", "roberta", "gpt2":
            with self.subTest(family):
                self.check(with_bare_vocabulary(checkpoint(family)))

    def test_a_bare_vocabulary_with_no_configuration(self) -> None:
        for family in "bert", "mpnet", "roberta", "gpt2":
            with self.subTest(family):
                folder = with_bare_vocabulary(checkpoint(family))
                (folder / "tokenizer_config.json").unlink()
                self.check(folder)

    def test_word_pieces_options(self) -> None:
        for options in (
            {"do_lower_case": False},
            {"do_lower_case": False, "strip_accents": True},
            {"strip_accents": False, "tokenize_chinese_chars": False},
        ):
            for form, folder in ("vocab.txt", with_bare_vocabulary(checkpoint())), ("tokenizer.json", checkpoint()):
                with self.subTest(form, **options):
                    edit(folder / "tokenizer_config.json", **options)
                    self.check(folder)

    def test_add_prefix_space(self) -> None:
        bare = with_bare_vocabulary(checkpoint("roberta"))
        for form, folder in ("vocab.json", bare), ("tokenizer.json", checkpoint("roberta")):
            with self.subTest(form):
                edit(folder / "tokenizer_config.json", add_prefix_space=True)
                self.check(folder)

    def test_the_configuration_lowers_case_unless_it_says_otherwise(self) -> None:
        folder = checkpoint(tokenizer=tiny_tokenizers.word_piece(do_lower_case=False))
        edit(folder / "tokenizer_config.json", "do_lower_case")
        self.check(folder)

    def test_added_tokens(self) -> None:
        tokenizer = tiny_tokenizers.word_piece()
        tokenizer.add_tokens(["millrace"])
        tokenizer.add_tokens(["[E1]"], special_tokens=True)
        self.check(checkpoint(tokenizer=tokenizer))

    def test_added_tokens_in_their_older_files(self) -> None:
        folder, size = with_bare_vocabulary(checkpoint(vocab_size=300)), len(tiny_tokenizers.word_piece())
        (folder / "added_tokens.json").write_text(json.dumps({"millrace": size, "[E1]": size + 1}))
        edit(folder / "special_tokens_map.json", additional_special_tokens=["[E1]"])
        model = self.check(folder)
        self.assertEqual(self.tokens(model, "[e1]"), transformers.AutoTokenizer.from_pretrained(folder).encode("[e1]"))

    def test_special_tokens_that_only_their_older_file_names(self) -> None:
        folder = with_bare_vocabulary(checkpoint())
        vocabulary = folder / "vocab.txt"
        vocabulary.write_bytes(vocabulary.read_bytes().replace(b"[UNK]", b"<unk>"))
        (folder / "tokenizer_config.json").unlink()
        edit(folder / "special_tokens_map.json", unk_token="<unk>")
        self.check(folder)

    def test_the_files_own_truncation_and_padding_are_not_used(self) -> None:
        folder, inner = checkpoint(), tiny_tokenizers.word_piece().backend_tokenizer
        inner.enable_truncation(6)
        inner.enable_padding(length=12)
        inner.save(str(folder / "tokenizer.json"))
        assert_near(self.embed(self.check(folder), [*TEXTS, LONG], truncate=True), encoded(folder, [*TEXTS, LONG]))

    def test_the_files_own_truncation_chooses_the_side(self) -> None:
        folder, inner = checkpoint(), tiny_tokenizers.word_piece().backend_tokenizer
        inner.enable_truncation(6, direction="left")
        inner.save(str(folder / "tokenizer.json"))
        assert_near(self.embed(self.push(folder), LONG, truncate=True), encoded(folder, [LONG]))
