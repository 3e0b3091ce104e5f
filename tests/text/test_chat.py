"""Chat completions: templates, streams, structure and tools, through OpenAI's and LangChain's clients."""

# mypy runs without pydantic, so its classes are Any.
# mypy: allow-subclassing-any

import json
import re
from functools import partial
from typing import Any, Literal

import pydantic
from generation_case import CONTEXT, PROMPT, GenerationCase, content, crowd, events, scripted, user, usual
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from text_case import assert_near
from tiny_models import decoder
from tiny_tokenizers import CHAT_TEMPLATE, TEXTS


class Sack(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True)
    grain: Literal["żyto", "小麦 🌾"]
    kilos: int = pydantic.Field(ge=1, le=50)


class Order(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True)
    buyer: str = pydantic.Field(max_length=6)
    sack: Sack | None


FORMS: dict[str, Any] = {"order": Order, "weigh": Sack}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "<é>", "parameters": form.model_json_schema()}}
    for name, form in FORMS.items()
]
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description | tojson }}\n{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function.arguments | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
# A random model must have room to finish what a grammar holds it to.
ROOMY = {"max_tokens": 300, "temperature": 1, "seed": 0}


class Chats(GenerationCase):
    def test_greedy_words_logprobs_and_usage(self) -> None:
        model = self.push(usual().folder)
        turns = [{"role": "system", "content": "Be brief."}, *user("Who?"), {"role": "assistant", "content": "Anna."}]
        for messages in user(PROMPT), turns + user(TEXTS[2]):
            ids = usual().chat_ids(messages)
            want = usual().greedy(ids, 12)
            reply = self.chat(model, messages, {"ignore_eos": True}, logprobs=True, top_logprobs=3)
            (choice,), usage, tokens = reply.choices, reply.usage, reply.choices[0].logprobs.content
            self.assertEqual((reply.object, reply.model, choice.finish_reason), ("chat.completion", model, "length"))
            self.assertEqual((choice.message.role, choice.message.content), ("assistant", usual().text(want)))
            self.assertEqual((usage.prompt_tokens, usage.completion_tokens), (len(ids), 12))
            self.assertEqual(usage.total_tokens, len(ids) + 12)
            best = usual().logits(ids + want)[-13:-1].log_softmax(-1).topk(3).values.numpy()
            assert_near([token.logprob for token in tokens], best[:, 0])
            assert_near([[each.logprob for each in token.top_logprobs] for token in tokens], best)

    def test_parts_are_joined_and_a_setting_replaces_the_template(self) -> None:
        template = "{{ mood }}{% for message in messages %}[{{ message.content.upper() }}]{% endfor %}{{ eos_token }}"
        model = self.push(usual().folder, chat_template=template)
        ids = usual().chat_ids(user("the\nmill"), chat_template=template, mood="glad")
        parts = user([{"type": "text", "text": text} for text in ("the", "mill")])
        reply = self.chat(model, parts, {"chat_template_kwargs": {"mood": "glad"}, "ignore_eos": True})
        self.assertEqual(reply.usage.prompt_tokens, len(ids))
        self.assertEqual(reply.choices[0].message.content, usual().text(usual().greedy(ids, 12)))

    def test_with_no_limit_a_reply_may_fill_the_context(self) -> None:
        ask = partial(self.chat, self.push(usual().folder, max_input_tokens=60), extra={"ignore_eos": True})
        reply = ask(max_tokens=None)
        self.assertEqual((reply.usage.total_tokens, reply.choices[0].finish_reason), (60, "length"))
        self.assertEqual(ask(max_completion_tokens=3).usage.completion_tokens, 3)

    def test_a_model_with_no_template_names_the_other_route(self) -> None:
        model = self.push(decoder(chat_template=None))
        self.assert_refused(self.call("POST", "/v1/chat/completions", crowd(model, 1, 1, True)[0]), "/v1/completions")
        self.assertEqual(self.complete(model).usage.completion_tokens, 12)


class Streams(GenerationCase):
    def test_the_sdk_joins_a_stream_into_the_whole_reply(self) -> None:
        model = self.push(usual().folder)
        options = {"n": 3, "temperature": 1, "seed": 4, "max_tokens": 30, "logprobs": True, "top_logprobs": 2}
        whole, chunks = self.chat(model, **options), list(self.chat(model, stream=True, **options))
        self.assertEqual(len({choice.message.content for choice in whole.choices}), 3)
        self.assertEqual(len({(chunk.id, chunk.object, chunk.usage) for chunk in chunks}), 1)
        with self.client().chat.completions.stream(model=model, messages=user(PROMPT), **options) as stream:
            joined = stream.until_done().current_completion_snapshot
        for got, want in zip(joined.choices, whole.choices, strict=True):
            self.assertEqual((got.message.role, got.message.content), ("assistant", want.message.content))
            self.assertEqual((got.finish_reason, got.logprobs.content), (want.finish_reason, want.logprobs.content))

    def test_usage_comes_once_and_last(self) -> None:
        body = {"model": self.push(scripted("alpha", " beta")), "messages": user(PROMPT), "temperature": 0}
        (reply,) = self.send_together([body | {"stream": True, "stream_options": {"include_usage": True}}])
        *chunks, last = events(reply)
        self.assertEqual([chunk["usage"] for chunk in chunks], [None] * 4)
        self.assertEqual([chunk["choices"][0]["finish_reason"] for chunk in chunks], [None, None, None, "stop"])
        length = len(usual().chat_ids(user(PROMPT)))
        want = {"prompt_tokens": length, "completion_tokens": 3, "total_tokens": length + 3}
        self.assertEqual((last["choices"], last["usage"]), ([], want | {"prompt_tokens_details": {"cached_tokens": 0}}))

    def test_characters_come_whole(self) -> None:
        model = self.push(scripted("é北🙂"))
        self.assertEqual([*filter(None, (content([it]) for it in self.chat(model, stream=True)))], [*"é北🙂"])
        (choice,) = self.chat(model, max_tokens=7, logprobs=True).choices
        self.assertEqual([token.bytes for token in choice.logprobs.content], [[it] for it in "é北🙂".encode()[:7]])
        self.assertEqual([choice.message.content, content(self.chat(model, max_tokens=7, stream=True))], ["é北�"] * 2)

    def test_no_part_of_a_stop_string_is_sent_and_a_false_start_is(self) -> None:
        model = self.push(scripted("alpha", " beta", "北", " gamma"))
        for stop, want in [
            ("ha be", "alp"),
            ("a北 g", "alpha bet"),
            ("alpha", ""),
            (["gamma", "北"], "alpha beta"),
            (["beta!", "mma!"], "alpha beta北 gamma"),
        ]:
            with self.subTest(stop):
                (choice,) = self.chat(model, stop=stop).choices
                self.assertEqual((choice.message.content, choice.finish_reason), (want, "stop"))
                self.assertEqual(content(self.chat(model, stop=stop, stream=True)), want)

    def test_reasoning_is_set_apart(self) -> None:
        model = self.push(scripted("<think>", "ponder", "</th", "ink>", "answer"))
        message, chunks = self.chat(model).choices[0].message, list(self.chat(model, stream=True))
        self.assertEqual((message.reasoning_content, message.content), ("ponder", "answer"))
        reasoning = "".join(getattr(chunk.choices[0].delta, "reasoning_content", "") for chunk in chunks)
        self.assertEqual((reasoning, content(chunks)), ("ponder", "answer"))


class Structure(GenerationCase):
    def test_a_schema_is_enforced(self) -> None:
        model, parse = self.push(usual().folder), self.client().chat.completions.parse
        reply = parse(model=model, messages=user(PROMPT), response_format=Order, n=8, **ROOMY)
        self.assertEqual({(type(it.message.parsed), it.finish_reason) for it in reply.choices}, {(Order, "stop")})
        self.assertEqual({choice.message.parsed.sack is None for choice in reply.choices}, {False, True})
        form = {"type": "json_schema", "json_schema": {"name": "order", "schema": Order.model_json_schema()}}
        ask = partial(self.chat, model, response_format=form, **ROOMY)
        self.assertEqual(content(ask(stream=True)), ask().choices[0].message.content)
        self.assertEqual(ask(max_tokens=3).choices[0].finish_reason, "length")

    def test_any_object_with_little_white_space(self) -> None:
        model, token = self.push(usual().folder), usual().tokenizer.convert_tokens_to_ids
        # It would write line breaks for ever, and soon closes what it opens.
        bias = {token("Ċ"): 100, token('"'): 6, token("}"): 4, token("]"): 6}
        reply = self.chat(model, response_format={"type": "json_object"}, logit_bias=bias, n=4, **ROOMY)
        for choice in reply.choices:
            self.assertIsInstance(json.loads(choice.message.content), dict)
            self.assertEqual(max(map(len, re.findall(r"\s+", choice.message.content))), 8)


class Tools(GenerationCase):
    def test_a_forced_call_fits_its_tool_whole_or_streamed(self) -> None:
        model = self.push(usual().folder, chat_template=TOOL_TEMPLATE)
        named = {"type": "function", "function": {"name": "weigh"}}
        for choice, names, reason in ("required", {*FORMS}, "tool_calls"), (named, {"weigh"}, "stop"):
            options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "n": 6, **ROOMY}
            with self.client().chat.completions.stream(model=model, messages=user(PROMPT), **options) as stream:
                joined = stream.get_final_completion()
            whole = self.chat(model, **options)
            self.assertEqual({each.message.tool_calls[0].function.name for each in whole.choices}, names)
            for got, want in zip(joined.choices, whole.choices, strict=True):
                ((streamed,), (call,)) = got.message.tool_calls, want.message.tool_calls
                FORMS[call.function.name].model_validate_json(call.function.arguments)
                self.assertEqual((want.finish_reason, got.finish_reason, want.message.content), (reason, reason, None))
                self.assertEqual(streamed.function.model_dump(include={"name", "arguments"}), dict(call.function))
                self.assertEqual(len(streamed.id), len(call.id))

    def test_a_call_that_the_model_chooses_to_make(self) -> None:
        pieces = "Weighing.", "<tool_", 'call>{"name": "wei', 'gh", "arguments": {"kil', 'os": 3}}', "</tool_call>"
        ask = partial(self.chat, self.push(scripted(*pieces, chat_template=TOOL_TEMPLATE)), tools=TOOLS)
        (choice,) = ask().choices
        (call,) = choice.message.tool_calls
        self.assertEqual((choice.message.content, choice.finish_reason), ("Weighing.", "tool_calls"))
        self.assertEqual((call.function.name, json.loads(call.function.arguments)), ("weigh", {"kilos": 3}))
        self.assertEqual(content(ask(stream=True)), "Weighing.")
        message = ask(tool_choice="none").choices[0].message
        self.assertEqual((message.content, message.tool_calls), ("".join(pieces), None))

    def test_a_call_and_its_result_go_back_through_the_template(self) -> None:
        def turns(arguments: Any) -> list[dict[str, Any]]:
            call = {"id": "one", "type": "function", "function": {"name": "weigh", "arguments": arguments}}
            result = {"role": "tool", "tool_call_id": "one", "content": "Heavy."}
            return [*user(PROMPT), {"role": "assistant", "content": None, "tool_calls": [call]}, result]

        model, sack = self.push(usual().folder, chat_template=TOOL_TEMPLATE), {"kilos": 3, "grain": "żyto"}
        ids = usual().chat_ids(turns(sack), tools=TOOLS, chat_template=TOOL_TEMPLATE)
        reply = self.chat(model, turns(json.dumps(sack)), tools=TOOLS, max_tokens=1, logprobs=True)
        self.assertEqual(reply.usage.prompt_tokens, len(ids))
        assert_near(reply.choices[0].logprobs.content[0].logprob, usual().logits(ids)[-1].log_softmax(-1).max().item())

    def test_a_template_that_would_drop_them_is_refused(self) -> None:
        model = self.push(usual().folder, chat_template=CHAT_TEMPLATE)
        self.assert_bad(partial(self.chat, model, tools=TOOLS), "template", "tools")


class LangChain(GenerationCase):
    def llm(self, **options: Any) -> Any:
        self.model = self.push(usual().folder, chat_template=TOOL_TEMPLATE)
        return ChatOpenAI(model=self.model, base_url=f"http://{self.server.address}/v1", api_key="none", **options)

    def test_invoke_and_stream(self) -> None:
        llm = self.llm(temperature=0, max_tokens=12, stream_usage=True)
        want, (first, *rest) = self.chat(self.model), llm.stream(PROMPT)
        for got in llm.invoke(PROMPT), sum(rest, first):
            self.assertEqual(got.content, want.choices[0].message.content)
            self.assertEqual(got.usage_metadata["total_tokens"], want.usage.total_tokens)

    def test_structured_output(self) -> None:
        llm = self.llm(**ROOMY)
        for method in "json_schema", "function_calling":
            self.assertIsInstance(llm.with_structured_output(Order, method=method).invoke(PROMPT), Order)

    def test_it_knows_a_prompt_that_is_too_long(self) -> None:
        with self.assertRaises(ContextOverflowError):
            self.llm().invoke("? " * CONTEXT)
