"""--default-chat-template-kwargs."""

import pytest

from phalanx.internal.errors import FatalError
from tests.support.chats import ChatModel
from tests.support.fake_shard import fake_router

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %} {{ enable_thinking }} {{ reasoning_effort }} {{ tone }}"


def test_a_request_goes_first_in_whichever_words(tmp_path):
    model = ChatModel(tmp_path, TEMPLATE, defaults={"enable_thinking": False, "reasoning_effort": "low", "tone": "dry"})
    for fields, prompt in [
        ({}, "False low dry"),
        ({"template_arguments": {"tone": "warm"}}, "False low warm"),
        ({"template_arguments": {"enable_thinking": True}}, "True low dry"),
        ({"template_arguments": {"thinking": True}}, "True low dry"),
        ({"enable_thinking": True}, "True low dry"),
        ({"reasoning_effort": "high"}, "True high dry"),
    ]:
        assert model.prompt(**fields) == f"Hello {prompt}"
        assert model.plan(**fields).max_reasoning_tokens == (0 if "False" in prompt else None)


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ({"messages": []}, "may not set messages"),
        ({"enable_thinkng": False}, "the template reads enable_thinking"),
        ({"enable_thinking": "False"}, "must be true or false"),
    ],
)
def test_bad_defaults_stop_the_start(tmp_path, defaults, message):
    with pytest.raises(FatalError, match=f"--default-chat-template-kwargs.* {message}"):
        ChatModel(tmp_path, TEMPLATE, defaults=defaults)


async def test_a_server_applies_them_and_names_those_without_effect(tokenizer_directory, tmp_path, caplog):
    (path := tmp_path / "template.jinja").write_text(TEMPLATE)
    defaults = {"tone": "dry", "colour": "red"}
    async with fake_router(tokenizer_directory, chat_template=path, default_chat_template_kwargs=defaults) as router:
        reply = await router.http.post("/chat_tokenize", json={"messages": [{"role": "user", "content": "Hello"}]})
    assert reply.json()["templated_text"] == "Hello   dry"
    assert "colour in --default-chat-template-kwargs has no effect" in caplog.text
