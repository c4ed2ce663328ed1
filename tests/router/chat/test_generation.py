"""What the engine does for a chat: the limit on reasoning, minimum lengths and finish reasons."""

import pytest

from phalanx_router.chat.types import Chat, FunctionTool
from phalanx_router.engine.request import GenerationRequest
from phalanx_router.engine.types import FinishReason, GenerationInput, Regex
from tests.support.chats import ASKED, summary
from tests.support.fake_shard import fake_router, last_admission
from tests.support.scripted import speak, write_byte_tokenizer

THOUGHT = "<think>\n" + "é, hm. " * 20 + "\n</think>\n\n"


@pytest.fixture(params=["on", "off"])
async def router(tmp_path, request):
    async with fake_router(
        write_byte_tokenizer(tmp_path, added=["<think>", "</think>"]), run_ahead=request.param
    ) as router:
        yield router


async def answer(router, text, chat, **fields):
    speak(router, lambda _: text)
    with GenerationRequest("grpc", {}) as request:
        await request.submit(router.model, GenerationInput([chat], **fields))
        await request.finish()
        return request.choices[0]


@pytest.mark.parametrize("grammar", [None, Regex("Yes")])
@pytest.mark.parametrize(("limit", "thought"), [(0, ""), (3, "é"), (40, "é, hm. " * 4 + "é, hm")])
async def test_reasoning_is_closed_at_its_limit_and_the_answer_follows(router, grammar, limit, thought):
    choice = await answer(router, THOUGHT + "Yes", Chat(ASKED, max_reasoning_tokens=limit), grammar=grammar)
    assert summary(choice.events) == (thought, "Yes", [])
    assert limit <= choice.num_reasoning_tokens <= limit + 5
    assert f"{thought}\n</think>\n\nYes" in router.model.tokenizer.decode(last_admission(router).token_ids)


async def test_a_closing_marker_that_has_no_room_is_not_begun(router):
    choice = await answer(router, "<think>abcdef", Chat(ASKED, max_reasoning_tokens=3), max_new_tokens=5)
    assert (summary(choice.events), choice.finish_reason) == (("abcd", "", []), FinishReason.LENGTH)


async def test_blocks_with_tokens_that_were_replaced_do_not_reach_the_prefix_cache(router):
    for limit in range(12, 30):
        choice = await answer(router, THOUGHT + "Yes", Chat(ASKED, max_reasoning_tokens=limit))
        admission, size = last_admission(router), router.shard.info.tokens_per_block
        cached = [
            router.shard._cache[admission.blocks[at // size], at % size] for at in range(admission.computed_tokens)
        ]
        assert cached == list(choice.sequence.token_ids)[: len(cached)] and len(cached) > 40


async def test_stop_strings_wait_for_the_minimum(router):
    choice = await answer(router, "a.b.c.d", Chat(ASKED), stop=["."], min_new_tokens=3)
    assert (choice.text, choice.matched_stop) == ("a.b", ".")
    sampling = last_admission(router).sampling
    assert (sampling.min_tokens, set(sampling.end_ids)) == (3, router.model.tokenizer.eos_ids)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, FinishReason.TOOL_CALLS),
        ({"stop": ["</tool_call>"]}, FinishReason.TOOL_CALLS),
        ({"stop": ["12"]}, FinishReason.STOP_SEQUENCE),
        ({"max_new_tokens": 48}, FinishReason.LENGTH),
    ],
)
async def test_only_whole_calls_finish_as_calls(router, fields, reason):
    text = '<tool_call>\n{"name": "f", "arguments": {"n": 123456}}\n</tool_call>'
    choice = await answer(router, text, Chat(ASKED, [FunctionTool("f")]), **fields)
    assert (choice.finish_reason, choice.text, len(summary(choice.events)[2])) == (reason, "", 1)
