"""OpenAI's SDK on /v1/responses. The SDK itself checks nothing, so each reply is also validated against its types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent

from tests.support.scripted import scripted_server

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
SHELL = {"type": "custom", "name": "shell", "format": {"type": "grammar", "syntax": "regex", "definition": "ls .*"}}
DISK = {"type": "namespace", "name": "disk", "description": "The disk.", "tools": [SHELL]}


class Add(pydantic.BaseModel):
    a: int
    b: int


class Total(pydantic.BaseModel):
    total: int


def answer(prompt):
    if "<tool_response>" in prompt:
        return '<think>\nIt is done.\n</think>\n\n{"total": 5}'
    if "disk__shell" in prompt:
        call = {"name": "disk__shell", "arguments": {"input": 'ls "é"'}}
    elif '"add"' in prompt:
        call = {"name": "add", "arguments": {"a": 2, "b": 3}}
    else:
        return "Hello there"
    return f"<think>\nI need a tool.\n</think>\n\n<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>"


@pytest.fixture(scope="module")
def scripted():
    with scripted_server(answer) as server:
        yield server


@pytest.fixture(scope="module")
def client(scripted):
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def raw_events(client, **fields):
    with client.responses.with_streaming_response.create(stream=True, **fields) as reply:
        lines = [line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data: ")]
    return [EVENT.validate_json(line, strict=True) for line in lines]


def validated(client, stream, **fields):
    if stream:
        return raw_events(client, **fields)[-1].response
    return Response.model_validate_json(client.responses.with_raw_response.create(**fields).text, strict=True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("store", [False, True])
def test_a_tool_loop_with_a_typed_result(client, scripted, stream, store):
    def ask(**fields):
        tools = [openai.pydantic_function_tool(Add, name="add")]
        fields |= {"model": "scripted", "tools": tools, "text_format": Total, "store": store}
        if not stream:
            return client.responses.parse(**fields)
        with client.responses.stream(**fields) as events:
            assert sum(event.type.endswith(".delta") for event in events) > 2
            return events.get_final_response()

    question = [{"role": "user", "content": "What is 2 + 3?"}]
    first = ask(input=question)
    call = first.output[-1]
    assert call.parsed_arguments == Add(a=2, b=3)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "five"}
    last = (
        ask(input=[result], previous_response_id=first.id) if store else ask(input=[*question, *first.output, result])
    )
    assert last.output_parsed == Total(total=5)
    assert all(text in scripted.prompts[-1] for text in ("2 + 3", "I need a tool.", '{"a": 2, "b": 3}', "five"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "kinds", "status"),
    [
        ({"include": ["message.output_text.logprobs"], "metadata": {"a": "b"}}, ["message"], "completed"),
        ({"max_output_tokens": 2, "instructions": "Be brief."}, ["message"], "incomplete"),
        (
            {
                "tools": [
                    {"type": "function", "name": "add", "parameters": Add.model_json_schema()},
                    {"type": "web_search"},
                ],
                "tool_choice": {
                    "type": "allowed_tools",
                    "mode": "auto",
                    "tools": [{"type": "function", "name": "add"}],
                },
                "reasoning": {"effort": "high", "summary": "auto"},
                "include": ["reasoning.encrypted_content"],
                "text": {"format": {"type": "json_schema", "name": "total", "schema": Total.model_json_schema()}},
            },
            ["reasoning", "function_call"],
            "completed",
        ),
        (
            {"tools": [DISK], "tool_choice": {"type": "custom", "name": "shell"}},
            ["reasoning", "custom_tool_call"],
            "completed",
        ),
    ],
)
def test_replies_and_events_are_of_the_sdks_types(client, stream, fields, kinds, status):
    response = validated(client, stream, input="Hi", **fields)
    assert ([item.type for item in response.output], response.status) == (kinds, status)


def test_a_failed_stream(client):
    # The scripted model fails, since the grammar forbids its answer.
    fields = {"input": "Hi", "text": {"format": {"type": "json_object"}}}
    assert [event.type for event in raw_events(client, **fields)[-2:]] == ["error", "response.failed"]
    with pytest.raises(openai.APIError) as caught:
        list(client.responses.create(stream=True, **fields))
    assert caught.value.code == "generation_failed"


def test_stored_responses(client):
    first = client.responses.create(input="List it.", tools=[DISK])
    call = first.output[-1]
    assert (call.namespace, call.name, call.input) == ("disk", "shell", 'ls "é"')
    items = [
        {"type": "custom_tool_call_output", "call_id": call.call_id, "output": [{"type": "input_text", "text": "é"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"role": "assistant", "content": "One more."},
        {"type": "function_call", "call_id": "1", "name": "add", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "0"},
        {"type": "additional_tools", "role": "developer", "tools": [SHELL]},
    ]
    second = client.responses.create(input=items, previous_response_id=first.id)
    counted = client.responses.input_tokens.count(input=items, previous_response_id=first.id)
    assert counted.input_tokens == second.usage.input_tokens
    assert client.responses.retrieve(second.id) == second

    listed = ResponseItemList.model_validate_json(client.responses.input_items.with_raw_response.list(second.id).text)
    paged = list(client.responses.input_items.list(second.id, limit=2))
    assert len(paged) == 3 + len(items) and [item.id for item in paged] == [item.id for item in listed.data]

    client.responses.delete(second.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(second.id)
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(input="And?", previous_response_id=second.id)
    assert caught.value.code == "previous_response_not_found"


@pytest.mark.parametrize("stream", [False, True])
def test_a_real_model_answers_as_in_chat_completions(sdk, stream):
    question, settings = "What is the capital of France?", {"model": "", "temperature": 0}
    response = validated(
        sdk,
        stream,
        input=question,
        max_output_tokens=16,
        include=["message.output_text.logprobs"],
        top_logprobs=2,
        **settings,
    )
    messages = [{"role": "user", "content": question}]
    [choice] = sdk.chat.completions.create(messages=messages, max_tokens=16, logprobs=True, **settings).choices
    assert response.output_text == choice.message.content and "Paris" in response.output_text
    logprobs = response.output[0].content[0].logprobs
    assert [each.logprob for each in logprobs] == [each.logprob for each in choice.logprobs.content]
    assert {len(each.top_logprobs) for each in logprobs} == {2}
