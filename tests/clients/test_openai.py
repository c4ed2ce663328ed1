import json
from typing import Literal

import openai
import pydantic
import pytest
import tokenizers

from tests.support.checkpoints import SMOLLM2
from tests.support.images import data_url, file_of, picture, user
from tests.support.scripted import IMAGE, scripted_server

PROMPT = "The capital of France is"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": SMOLLM2, "temperature": 0}

# The SDK calls the completions route deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Weather(pydantic.BaseModel):
    """Look up the weather in a city."""

    city: Literal["Paris", "Zürich"]
    unit: Literal["celsius", "fahrenheit"]


class Clock(pydantic.BaseModel):
    """Look up the time in a time zone."""

    hours_from_utc: int = pydantic.Field(ge=-12, le=14)


class Trip(pydantic.BaseModel):
    stops: list[Weather] = pydantic.Field(min_length=1, max_length=2)
    is_booked: bool
    note: str | None = pydantic.Field(max_length=12)


TOOL_MODELS = {"Weather": Weather, "Clock": Clock}
WITH_TOOLS = {
    **GREEDY,
    "messages": [{"role": "user", "content": "What is the weather in Paris?"}],
    "tools": [openai.pydantic_function_tool(model) for model in TOOL_MODELS.values()],
    "max_tokens": 80,
}
NAMED = {"type": "function", "function": {"name": "Weather"}}


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))


def test_models(sdk):
    assert [model.id for model in sdk.models.list()] == [SMOLLM2]
    assert sdk.models.retrieve(SMOLLM2).id == SMOLLM2


def test_a_prompt_may_be_text_or_ids_or_a_list_of_either(sdk, tokenizer):
    def complete(prompt):
        choices = sdk.completions.create(**GREEDY, prompt=prompt, max_tokens=6).choices
        assert [choice.index for choice in choices] == list(range(len(choices)))
        return [choice.text for choice in choices]

    texts = [PROMPT, "One, two, three,"]
    ids = [tokenizer.encode(text).ids for text in texts]
    answers = complete(texts)
    assert answers[0].startswith(" Paris") and answers[1].startswith(" four")
    assert complete(ids) == answers
    assert complete(texts[0]) + complete(ids[1]) == answers


def test_echo_scores_the_prompt(sdk, tokenizer):
    reply = sdk.completions.create(**GREEDY, prompt=PROMPT, max_tokens=2, echo=True, logprobs=3)
    text, scores, length = reply.choices[0].text, reply.choices[0].logprobs, len(tokenizer.encode(PROMPT))
    assert text.startswith(PROMPT + " Paris") and "".join(scores.tokens) == text
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (length, 2)
    assert scores.text_offset == [len("".join(scores.tokens[:index])) for index in range(length + 2)]
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert [top[token] for token, top in zip(scores.tokens[1:], scores.top_logprobs[1:], strict=True)] == (
        scores.token_logprobs[1:]
    )
    assert len(scores.top_logprobs[-1]) == 3 and max(scores.top_logprobs[-1].values()) == scores.token_logprobs[-1]


def test_seeded_completions_stream_what_they_return(sdk):
    request = {"model": SMOLLM2, "prompt": "Once upon a time", "max_tokens": 10, "n": 3, "seed": 7}
    whole = sdk.completions.create(**request)
    *chunks, last = sdk.completions.create(**request, stream=True, stream_options={"include_usage": True})
    pieces = [choice for chunk in chunks for choice in chunk.choices]
    streamed = ["".join(piece.text for piece in pieces if piece.index == index) for index in range(3)]
    assert streamed == [choice.text for choice in whole.choices] and len(set(streamed)) == 3
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens


def test_stop_text_is_dropped(sdk):
    (choice,) = sdk.completions.create(**GREEDY, prompt="One, two, three,", stop="five").choices
    assert (choice.text, choice.finish_reason) == (" four, ", "stop")


def test_logit_bias_penalties_and_extensions_take_effect(sdk, tokenizer):
    def complete(**options):
        return sdk.completions.create(**GREEDY | options, prompt=PROMPT, max_tokens=12)

    (banana,), (end,) = tokenizer.encode(" banana").ids, tokenizer.encode("<|im_end|>").ids
    assert complete(logit_bias={str(banana): 100}).choices[0].text == " banana" * 12
    assert complete(logit_bias={str(end): 100}).usage.completion_tokens == 1
    assert complete(logit_bias={str(end): 100}, extra_body={"ignore_eos": True}).usage.completion_tokens == 12
    greedy = complete().choices[0].text
    assert complete(temperature=2, extra_body={"top_k": 1}).choices[0].text == greedy
    assert complete(temperature=2, extra_body={"min_p": 1}).choices[0].text == greedy
    assert complete(frequency_penalty=-2, presence_penalty=-2).choices[0].text != greedy
    assert complete(extra_body={"repetition_penalty": 5}).choices[0].text != greedy


def test_vllms_fields_take_effect(sdk, tokenizer):
    def complete(prompt=PROMPT, temperature=0, **fields):
        request = {"model": SMOLLM2, "prompt": prompt, "max_tokens": 12, "temperature": temperature}
        return sdk.completions.create(**request, extra_body=fields)

    (end,), greedy = tokenizer.encode("<|im_end|>").ids, complete().choices[0].text
    assert complete(temperature=2, top_p=0).choices[0].text == greedy
    assert complete(logit_bias={str(end): 100}, min_tokens=5).usage.completion_tokens == 6
    cut = complete(f"Forget this.\n{PROMPT}", truncate_prompt_tokens=len(tokenizer.encode(PROMPT)))
    assert cut.choices[0].text == greedy
    for grammar in ('start: " " ("Oslo" | "Paris") "!"', 'root ::= " " ("Oslo" | "Paris") "!"'):
        assert complete(guided_grammar=grammar).choices[0].text == " Paris!"


def test_a_final_message_is_continued(sdk):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    reply = sdk.chat.completions.create(**GREEDY, messages=messages, extra_body={"continue_final_message": True})
    assert reply.choices[0].message.content.startswith(" Paris")


def test_chat_takes_text_or_content_parts(sdk):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    plain, parted = (
        sdk.chat.completions.create(**GREEDY, messages=messages, max_completion_tokens=40).choices[0]
        for messages in (QUESTION, parts)
    )
    assert plain == parted
    assert (plain.message.role, plain.finish_reason) == ("assistant", "stop") and "Paris" in plain.message.content


def test_chat_logprobs_spell_the_message(sdk):
    (choice,) = sdk.chat.completions.create(
        **GREEDY, messages=QUESTION, max_tokens=40, logprobs=True, top_logprobs=2
    ).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        best, second = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, entry.logprob) and second.logprob <= best.logprob <= 0


def test_the_stream_helper_adds_up_to_the_whole_reply(sdk):
    story = [{"role": "user", "content": "Tell me a story."}]
    request = {"model": SMOLLM2, "messages": story, "max_tokens": 12, "n": 2, "seed": 3, "logprobs": True}
    whole = sdk.chat.completions.create(**request)
    with sdk.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot  # the final one raises if cut for length

    def summary(reply):
        return [(c.message.role, c.message.content, c.finish_reason, c.logprobs.content) for c in reply.choices]

    assert summary(streamed) == summary(whole)
    assert whole.choices[0].message.content != whole.choices[1].message.content
    assert streamed.usage.total_tokens == whole.usage.total_tokens == whole.usage.prompt_tokens + 24


async def test_the_async_client_streams_with_usage(server):
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        stream = await client.chat.completions.create(
            **GREEDY, messages=QUESTION, max_tokens=40, stream=True, stream_options={"include_usage": True}
        )
        opening, *chunks, last = [chunk async for chunk in stream]
    assert opening.choices[0].delta.role == "assistant"
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert last.choices == [] and last.usage.completion_tokens == len(chunks)


def test_parse_returns_the_pydantic_model(sdk):
    request = {**GREEDY, "messages": [{"role": "user", "content": "Plan a trip."}], "response_format": Trip}
    parsed = sdk.chat.completions.parse(**request, max_tokens=100).choices[0].message.parsed
    assert isinstance(parsed, Trip)
    with sdk.chat.completions.stream(**request, max_tokens=100) as stream:
        assert [event.parsed for event in stream if event.type == "content.done"] == [parsed]
    with pytest.raises(openai.LengthFinishReasonError):
        sdk.chat.completions.parse(**request, max_tokens=3)


def test_any_json_object(sdk):
    messages = [{"role": "user", "content": 'Repeat this JSON: {"city": "Paris"}'}]
    reply = sdk.chat.completions.create(
        **GREEDY, messages=messages, response_format={"type": "json_object"}, max_tokens=60
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize("tool_choice", [NAMED, "required"], ids=["named", "required"])
def test_forced_tool_calls_streamed_and_not(sdk, tool_choice):
    request = {**WITH_TOOLS, "tool_choice": tool_choice, "parallel_tool_calls": False}
    (whole,) = sdk.chat.completions.parse(**request).choices
    with sdk.chat.completions.stream(**request) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls" and not choice.message.content
        assert call.id and call.type == "function"
        assert isinstance(call.function.parsed_arguments, TOOL_MODELS[call.function.name])
        assert tool_choice == "required" or call.function.name == "Weather"
    assert streamed.message.tool_calls[0].function == whole.message.tool_calls[0].function


@pytest.mark.parametrize("method", ["create", "parse"])
def test_a_tool_result_reaches_the_next_turn(sdk, method):
    ask = getattr(sdk.chat.completions, method)
    message = ask(**WITH_TOOLS, tool_choice=NAMED).choices[0].message

    def follow_up(result):
        answer = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}
        return ask(**WITH_TOOLS | {"messages": [*WITH_TOOLS["messages"], message, answer]}, tool_choice=NAMED)

    short, long = follow_up("Sunny"), follow_up("Sunny and warm")
    assert long.usage.prompt_tokens == short.usage.prompt_tokens + 2
    assert long.choices[0].message.tool_calls[0].id != message.tool_calls[0].id


@pytest.mark.parametrize("properties", [{}, {"city": {"type": "string"}}], ids=["none", "one"])
def test_a_forced_call_has_only_the_listed_parameters(sdk, properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    tools = [{"type": "function", "function": {"name": "Weather", "parameters": parameters}}]
    (choice,) = sdk.chat.completions.create(**WITH_TOOLS | {"tools": tools}, tool_choice=NAMED).choices
    assert json.loads(choice.message.tool_calls[0].function.arguments).keys() == properties.keys()


def test_tool_choice_none_gives_text(sdk):
    (choice,) = sdk.chat.completions.create(**WITH_TOOLS | {"max_tokens": 8}, tool_choice="none").choices
    assert choice.message.content and choice.message.tool_calls is None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "kind", "param"),
    [
        ({"model": "another"}, openai.NotFoundError, None),
        ({"temperature": -1}, openai.BadRequestError, "temperature"),
        ({"max_completion_tokens": 10**6}, openai.BadRequestError, "max_completion_tokens"),
        ({"messages": []}, openai.BadRequestError, "messages"),
        ({"tool_choice": "required"}, openai.BadRequestError, "tool_choice"),
        ({"extra_body": {"guided_regex": "("}}, openai.BadRequestError, "guided_regex"),
        ({"extra_body": {"colour": "red"}}, openai.BadRequestError, "colour"),
    ],
)
def test_refusals_are_the_sdks_errors(sdk, fields, kind, param, stream):
    with pytest.raises(kind) as caught:
        sdk.chat.completions.create(**{"model": SMOLLM2, "messages": QUESTION, **fields}, stream=stream)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)
    assert caught.value.request_id


def test_images_in_a_chat_and_in_a_stored_response():
    file = file_of(picture(90, 60))
    asked = [{"role": "user", "content": [{"type": "input_image", "image_url": data_url(file), "detail": "auto"}]}]
    with (
        scripted_server(lambda prompt: str(prompt.count(IMAGE)), takes_images=True) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client,
    ):
        reply = client.chat.completions.create(model="scripted", messages=[user(file, "What is it?")])
        assert reply.choices[0].message.content == "6"
        first = client.responses.create(model="scripted", input=asked)
        second = client.responses.create(model="scripted", input=asked, previous_response_id=first.id)
        assert (first.output_text, second.output_text) == ("6", "12")
        assert client.responses.input_items.list(first.id).data[0].content[0].image_url == data_url(file)
