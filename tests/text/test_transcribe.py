"""Speech to text, through OpenAI's and Hugging Face's clients, against transformers."""

import base64
import json
import shutil
import socket
import struct
import subprocess
import zlib
from typing import Any

import numpy as np
import openai
from client import Array, Reply
from huggingface_hub import InferenceClient
from plain_media import png, wav, write_vit, write_whisper
from served import ADMIN_KEY, ROOT, bearer, call
from text_case import TextCase
from tiny_models import new_folder
from tiny_whisper import IDS, MAX_TOKENS, RATE, heard, pipeline, recorded, segments, tune, whisper
from waiting import PATIENCE, eventually

ROUTE = "/v1/audio/transcriptions"
FORM = {"content-type": "multipart/form-data; boundary=edge"}


def form(*parts: tuple[str, str | bytes]) -> bytes:
    head = '--edge\r\nContent-Disposition: form-data; name="{}"\r\n\r\n'
    encoded = (
        head.format(name).encode() + (it.encode() if isinstance(it, str) else it) + b"\r\n" for name, it in parts
    )
    return b"".join(encoded) + b"--edge--\r\n"


class SpeechCase(TextCase):
    def transcribe(self, model: str, sound: Array | bytes, key: str = "", **options: Any) -> Any:
        url, file = f"http://{self.server.address}/v1", sound if isinstance(sound, bytes) else recorded(sound)
        with openai.OpenAI(base_url=url, api_key=key or self.admin_key or "none", max_retries=0) as client:
            return client.audio.transcriptions.create(model=model, file=("sound", file), **options)

    def recognise(self, model: str, samples: Array, **parameters: Any) -> Any:
        client = InferenceClient(model=f"http://{self.server.address}/v1/models/{model}/predict", token=self.admin_key)
        return client.automatic_speech_recognition(recorded(samples), extra_body=parameters)

    def post(self, *parts: tuple[str, str | bytes]) -> Reply:
        return call(self.server, "POST", ROUTE, form(*parts), FORM | bearer(self.admin_key or "none"))


class Transcripts(SpeechCase):
    admin_key = ADMIN_KEY

    def test_one_window_gives_the_pipelines_text(self) -> None:
        folder = whisper(has_timestamps=False)
        model, texts = self.push(folder), set()
        for seed, seconds in enumerate([0.01, 0.7, 1.3, 2]):
            samples = tune(seconds, seed)
            texts.add(want := heard(folder, samples)["text"])
            self.assertEqual(self.recognise(model, samples).text, want)
            self.assertEqual(self.transcribe(f"owner/{model}:1", samples).text, want.strip())
        options: Any
        for options in {"language": "de"}, {"language": "French"}, {"prompt": " 12 mills"}:
            texts.add(want := heard(folder, samples, **options)["text"])
            self.assertEqual(self.transcribe(model, samples, **options).text, want.strip(), options)
        options = {"task": "translate", "language": "fr"}
        texts.add(want := heard(folder, samples, **options)["text"])
        self.assertEqual(self.recognise(model, samples, generate_kwargs=options).text, want)
        self.assertGreater(len(texts), 5)

    def test_a_model_that_knows_only_english(self) -> None:
        folder, samples = whisper(is_multilingual=False, has_timestamps=False), tune(1.5)
        model, want = self.push(folder), heard(folder, samples)["text"].strip()
        self.assertEqual([self.transcribe(model, samples, **it).text for it in ({}, {"language": "en"})], [want] * 2)
        self.assertEqual(self.transcribe(model, 0 * samples, response_format="verbose_json").language, "english")
        with self.assertRaisesRegex(openai.BadRequestError, "only English"):
            self.transcribe(model, samples, language="de")

    def test_a_long_recording_is_sought_through_as_transformers_does(self) -> None:
        model, samples, tokenizer = self.push(whisper()), tune(15.5), pipeline(whisper()).tokenizer
        prompt = {"prompt_ids": tokenizer.get_prompt_ids("mill", return_tensors="pt"), "language": "de"}
        for ours, theirs in ({"prompt": "mill", "language": "de"}, prompt), ({}, {}):
            reply = self.transcribe(model, samples, response_format="verbose_json", **ours)
            got, want = reply.segments, segments(whisper(), samples, **theirs)
            self.assertEqual([each.id for each in got], list(range(len(want))))
            for each, wanted in zip(got, want, strict=True):
                tokens = wanted["tokens"].tolist()
                self.assertEqual(each.tokens, tokens[: len(each.tokens)])
                self.assertEqual(each.text, tokenizer.decode([it for it in tokens if it < IDS["endoftext"]]))
                if tokens[-1] > IDS["notimestamps"]:
                    self.assertAlmostEqual(each.end, float(wanted["end"]))
                self.assertAlmostEqual(each.start, each.seek / 100 + (tokens[0] - IDS["notimestamps"] - 1) / 50)
                self.assertTrue(each.avg_logprob < 0 <= each.no_speech_prob <= 1 and each.compression_ratio > 0)
        self.assertGreater(len({each.seek for each in got}), 8, "windows must start where the last segment ended")
        self.assertEqual((reply.duration, reply.text), (15.5, "".join(each.text for each in got).strip()))
        self.assertEqual(self.transcribe(model, samples).text, reply.text)
        chunks = self.recognise(model, samples, return_timestamps=True).chunks
        self.assertEqual([(it.text, it.timestamp) for it in chunks], [(it.text, [it.start, it.end]) for it in got])

    def test_each_format_keeps_text_as_text(self) -> None:
        first, second = " A <b> &\n\nB --> C", " déjà."
        model = self.push(write_whisper(new_folder(), first, second))
        whole, cues = (first + second).strip(), ["00:00:00,000 --> 00:00:01,000", "00:00:01,000 --> 00:00:02,000"]
        self.assertEqual(self.transcribe(model, wav(), response_format="text"), whole + "\n")
        srt = f"1\n{cues[0]}\nA <b> &  B -→ C\n\n2\n{cues[1]}\ndéjà.\n\n"
        self.assertEqual(self.transcribe(model, wav(), response_format="srt"), srt)
        vtt = f"WEBVTT\n\n{cues[0]}\nA &lt;b&gt; &amp;  B --&gt; C\n\n{cues[1]}\ndéjà.\n\n".replace(",", ".")
        self.assertEqual(self.transcribe(model, wav(), response_format="vtt"), vtt)
        reply = self.transcribe(model, wav(), response_format="verbose_json", timestamp_granularities=["segment"])
        self.assertEqual((reply.text, reply.language, reply.duration), (whole, "french", 2.5))
        # A window whose last segment is whole is followed by the next whole window.
        longer = self.transcribe(model, wav(8.5), response_format="verbose_json").segments
        self.assertEqual(
            [(it.seek, it.start) for it in longer], [(100 * at, at + it) for at in (0, 3, 6) for it in (0, 1)]
        )
        ratio = len(whole.encode()) / len(zlib.compress(whole.encode()))
        self.assertAlmostEqual(reply.segments[0].compression_ratio, ratio, delta=0.1)

    def test_digital_silence_has_no_words_and_does_not_choose_the_language(self) -> None:
        model, silence = self.push(whisper()), np.zeros(4 * RATE, np.float32)
        reply = self.transcribe(model, silence, response_format="verbose_json")
        self.assertEqual((reply.text, reply.segments, reply.language, reply.duration), ("", [], "unknown", 4))
        self.assertEqual(self.transcribe(model, silence[:100], response_format="srt"), "")
        alone, late = (
            self.transcribe(model, samples, response_format="verbose_json")
            for samples in (tune(3), np.concatenate([silence, tune(3)]))
        )
        self.assertEqual((late.text, late.language), (alone.text, alone.language))
        self.assertAlmostEqual(late.segments[0].start, alone.segments[0].start + 4)

    def test_a_temperature_samples_and_a_seed_repeats_that(self) -> None:
        model = self.push(whisper())
        texts = [self.transcribe(model, tune(1), temperature=1, extra_body={"seed": it}).text for it in (1, 1, 2)]
        self.assertTrue(texts[0] == texts[1] != texts[2], texts)

    def test_a_long_prompt_keeps_its_end(self) -> None:
        model, kept = self.push(whisper()), "abcdefghijklmnopqrstuvwxyz"[: MAX_TOKENS // 2 - 2]
        want = self.transcribe(model, tune(1), prompt=kept).text
        self.assertEqual(self.transcribe(model, tune(1), prompt=f"{'mill ' * 20_000}{kept}").text, want)

    def test_mistakes_are_named_in_openais_form(self) -> None:
        model, sound = self.push(whisper()), recorded(tune(1))
        value: Any
        for field, value, words in [
            ("language", "millish", "millish.* en, de, fr"),
            ("prompt", "a <|de|>", "special token"),
            ("prompt", b"\xff", "UTF-8"),
            ("response_format", "diarized_json", "verbose_json"),
            ("temperature", "-1", "from 0"),
            ("temperature", "warm", "warm"),
            ("temperature", "NaN", "expected"),
            ("timestamp_granularities[]", "word", "only segment"),
            ("stream", "true", "not supported"),
            ("include[]", "logprobs", "not supported"),
            ("chunking_strategy[type]", "server_vad", "not supported"),
            ("file", sound, "two"),
        ]:
            with self.subTest(field):
                reply = self.post(("file", sound), (field, value), ("model", model))
                self.assert_refused(reply, f"^{field.partition('[')[0]}: .*{words}")
        harmless = {"stream": "false", "user": "7", "language": "", "temperature": "0.0", "top_p": "1.0"}
        reply = self.post(("file", sound), ("model", model), *harmless.items())
        self.assertEqual(reply.json(), {"text": self.transcribe(model, sound).text})

        for file, words in (b"", "empty"), (png(), "known format"), (sound[:-999], "damaged"), (wav(0), "no samples"):
            with self.assertRaisesRegex(openai.BadRequestError, words) as refusal:
                self.transcribe(model, file)
            self.assertEqual(refusal.exception.param, "file")
            self.assert_refused(self.call("POST", f"/v1/models/{model}/predict", file), words)
        vast = sound[:40] + struct.pack("<I", 4 * RATE * 5 * 3600) + sound[44:]
        self.assert_refused(self.post(("file", vast), ("model", model)), "4 hours", 413, "too_large")
        late = np.concatenate([tune(5), [np.nan]])
        self.assert_refused(self.post(("file", recorded(late)), ("model", model)), "^file: at .* s, .*NaN")

        self.assert_refused(self.post(("model", model)), "^file: ")
        self.assert_refused(self.post(("file", sound)), "model")
        self.assert_refused(self.post(("file", sound), ("model", "absent")), "absent", 404, "not_found")
        self.assert_refused(self.post(("file", sound), ("model", self.push(write_vit(new_folder())))), "predict")
        self.assert_refused(self.try_embed(model), ROUTE)
        self.assert_refused(self.call("POST", ROUTE, {"model": model}), "multipart")
        cut = form(("model", model), ("file", sound))[:-20]
        self.assert_refused(call(self.server, "POST", ROUTE, cut, FORM | bearer(self.admin_key)), "malformed")

    def test_predict_refuses_what_it_cannot_honour(self) -> None:
        model, sound = self.push(whisper()), base64.b64encode(wav()).decode()
        self.assert_refused(self.try_predict(model, sound, return_timestamps="word"), "^return_timestamps")
        self.assert_refused(self.try_predict(model, sound, chunk_length_s=30), "^chunk_length_s")
        self.assert_refused(self.try_predict(model, sound, generation_parameters={"top_k": 2}), "top_k")
        self.assert_refused(self.try_predict(model, sound, generate_kwargs={"num_beams": 5}), "num_beams")
        self.assert_refused(self.try_predict(model, [sound]), "one recording")

    def test_a_key_reaches_only_its_models_and_requests_are_counted(self) -> None:
        model, other = self.push(whisper()), self.push(whisper())
        key = self.call("POST", "/v1/keys", {"name": "ear", "role": "infer", "models": [model]})
        key = json.loads(key.body)["key"]
        self.transcribe(model, tune(3), key)
        self.assertRaises(openai.PermissionDeniedError, self.transcribe, other, tune(1), key)
        self.assertRaises(openai.AuthenticationError, self.transcribe, model, tune(1), "wrong")
        self.assertRaises(openai.BadRequestError, self.transcribe, model, b"?", key)
        (statistics,) = self.call("GET", f"/v2/models/{model}/stats").json()["model_stats"]
        self.assertEqual([statistics["inference_stats"][it]["count"] for it in ("success", "fail")], [1, 1])


class LongRecordings(SpeechCase):
    def test_it_outlasts_the_timeout_in_little_memory_and_ends_when_its_client_leaves(self) -> None:
        self.use_own_server("--request-timeout", "2s", "--memory-limit", "48MiB", "--threads", "1")
        self.push(whisper(), "ear", max_queue=1)
        # Two hours, which would take 440 MiB as the model's samples.
        seconds, head = 7200, bytearray(wav(0))
        head[24:44] = struct.pack("<IIHH4sI", 1000, 1000, 1, 8, b"data", 1000 * seconds)
        body = form(("model", "ear"), ("file", bytes(head) + np.random.default_rng(0).bytes(1000 * seconds)))
        request = f"POST {ROUTE} HTTP/1.1\r\nHost: {self.server.address}\r\nContent-Type: {FORM['content-type']}\r\n"
        host, port = self.server.address.rsplit(":", 1)
        with socket.create_connection((host, int(port)), PATIENCE) as client:
            client.sendall(f"{request}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            eventually(lambda: self.server.metric("millrace_generated_tokens_total", "ear") > 2 * MAX_TOKENS)
            client.settimeout(2.5)
            self.assertRaises(TimeoutError, client.recv, 1000)
            self.assertRaisesRegex(openai.RateLimitError, "max_queue", self.transcribe, "ear", tune(1))
        eventually(lambda: self.post(("model", "ear"), ("file", wav(1))).status == 200, "it left the queue")
        eventually(lambda: self.server.metric("millrace_cache_used_bytes") == 0, "its pages were freed")


class PublishedModel(SpeechCase):
    def test_whisper_tiny_hears_what_transformers_does(self) -> None:
        if not (shutil.which("espeak-ng") and shutil.which("ffmpeg")):
            subprocess.run([ROOT / "tests/install", "espeak-ng", "ffmpeg"], check=True)
        source, words = "openai/whisper-tiny", "The water turns the wheel. The wheel turns the stone all day long."
        self.use_own_server("--threads", "2", f"ear=hf://{source}")
        spoken = subprocess.check_output(["espeak-ng", "-s", "140", "--stdout", words])

        def converted(options: str) -> bytes:
            return subprocess.check_output(f"ffmpeg -v error -i - {options} -".split(), input=spoken)

        samples = np.frombuffer(converted("-ar 16000 -f f32le"), np.float32).copy()
        want = heard(source, samples)["text"]
        self.assertIn("water", want)
        self.assertEqual(self.recognise("ear", samples).text, want)
        reply = self.transcribe("ear", samples, response_format="verbose_json")
        chunks = [
            (each["text"], each["timestamp"]) for each in heard(source, samples, return_timestamps=True)["chunks"]
        ]
        self.assertEqual([(each.text, (each.start, each.end)) for each in reply.segments], chunks)
        self.assertEqual(reply.language, "english")
        self.assertIn("water", self.transcribe("ear", converted("-c:a libopus -f webm")).text)
