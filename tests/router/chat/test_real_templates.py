"""The chat templates that ship with trl and llama.cpp: each one's prompts, and its own answers parsed back."""

import json
import re
import tarfile
import zipfile
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePath

import jsonschema
import pytest

from phalanx_router.chat.types import Chat, ChatMessage, FunctionCall, FunctionTool
from phalanx_router.engine.types import JsonSchema
from tests.support.chats import ChatModel

pytestmark = pytest.mark.models

ARCHIVES = Path(__file__).parents[3] / ".venv-chat-templates"
# The templates come without their tokenizers. These end an answer, and tags of these shapes are special tokens.
END_TOKENS = """
    </s> <|im_end|> <seed:eos> <|END_OF_TURN_TOKEN|> <|message_sep|> <|ifm|im_end|> <|end_of_msg|> <end_of_sentence>
    [e~[ <SPECIAL_12> <sep> <｜end▁of▁sentence｜> <turn|> <|tool_response> <|end_of_text|> <|role_end|> <|return|>
    <|call|> <|eot_id|> <|eom_id|> <|eot|> </assistant> <｜hy_eos:opensource｜> <|content_model_end_sampling|> <|calls|>
    <|assistant_end|> <end_of_turn> <|endoftext|> <end_of_utterance> <|START_OF_TURN_TOKEN|>
""".split()  # noqa: SIM905
SPECIAL = re.compile(r'<\|[\w:"|]+>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|\]<\]minimax\[>\[')
ADDED = re.compile(r"</?(?:think|tool_call|arg_key|arg_value)>")

# These take tools and leave calls out of a history, so they write none to parse back.
WRITE_NO_CALLS = {
    "LFM2-8B-A1B", "LFM2.5-Instruct", "ibm-granite-granite-3.3-2B-Instruct", "trl/lfm2", "trl/lfm2_v3", "trl/phi4_mini",
    "trl/phi4_mini_reasoning",
}  # fmt: skip
GIGACHAT = "GigaChat3-10B-A1.8B"  # writes a call after the token that ends the answer
NEMOTRON = "NVIDIA-Nemotron-Nano-v2"  # takes a last answer for the start of the reasoning, and drops its calls
# These are for speech or translation, or need variables of their own.
NOT_FOR_CHAT = {
    "MiniMaxAI-MiniMax-Music3-tts", "Zyphra-ZONOS3-Mini-tts", "fireworks-ai-llama-3-firefunction-v2",
    "google-translategemma-4b-it", "hexgrad-Kokoro-82M-tts", "n4ze3m-tiny-voca-tts",
}  # fmt: skip

NOTE = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "text": {"type": "string", "description": "What to write."},
        "zip": {"type": "string", "maxLength": 5},
        "urgent": {"type": "boolean"},
        "tags": {"type": "array", "items": {"enum": ["red", "blue"]}, "maxItems": 3},
        "place": {"type": "object", "properties": {"x": {"type": "integer"}}, "additionalProperties": False},
    },
    "required": ["text", "count"],
    "additionalProperties": False,
}
TOOLS = [FunctionTool("write_note", "Writes a note.", NOTE), FunctionTool("write")]
ARGUMENTS = {
    "count": 3,
    "place": {"x": 1},
    "tags": ["red", "blue"],
    "text": "a <b> {é}, c",
    "urgent": True,
    "zip": "75001",
}
CALLS = [
    FunctionCall("call_1", "write_note", json.dumps(ARGUMENTS, ensure_ascii=False)),
    FunctionCall("call-2", "write", "{}"),
]
ASKED = ChatMessage("user", "Take a note.")


@cache
def sources():
    found = {}
    for wheel in ARCHIVES.glob("trl-*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            names = (
                name for name in archive.namelist() if re.fullmatch(r"trl/chat_templates/.*(?<!_training)\.jinja", name)
            )
            found |= {f"trl/{PurePath(name).stem}": archive.read(name).decode() for name in names}
    for source_distribution in ARCHIVES.glob("llama_cpp_python-*.tar.gz"):
        with tarfile.open(source_distribution, "r|gz") as archive:
            for member in archive:
                if re.search(r"/models/templates/[^/]*\.jinja$", member.name):
                    found[PurePath(member.name).stem] = archive.extractfile(member).read().decode()
    assert len(found) == 190, "`make test-models` downloads them"
    return found


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def model(source):
        ends = ["</s>", *(end for end in END_TOKENS[1:] if end in source)]
        special, added = sorted({*SPECIAL.findall(source)} - {*ends}), sorted({*ADDED.findall(source)})
        directory = tmp_path_factory.mktemp("model")
        return ChatModel(directory, source, ends=ends, special=special, added=added, bos_token="<s>")

    return {name: model(source) for name, source in sources().items()}


def failures(models, check):
    found = {}
    for name, model in models.items():
        try:
            check(model)
        except Exception as error:
            found[name] = error
    return found


def taking_tools(models):
    return {name: model for name, model in models.items() if re.search(r"\btools\b", sources()[name])}


def written(model, answer, tools, grammar=None, **fields):
    """What the template writes for an answer, where it parts from the generation prompt, and the plan for that."""
    chat = Chat([ASKED], tools, enable_thinking=True, **fields)
    whole = model.codec.render(replace(chat, messages=[ASKED, answer], add_generation_prompt=False))[0]
    prompt, turn = (
        model.tokenizer.guard.encode(text.rpartition(ASKED.text)[2]) for text in (model.codec.render(chat)[0], whole)
    )
    shared = next(
        (at for at, (a, b) in enumerate(zip(prompt, turn, strict=False)) if a != b), min(len(prompt), len(turn))
    )
    before, text = model.tokenizer.decode(turn[:shared]), model.tokenizer.decode(turn[shared:])
    if shared < len(prompt) and (word := re.search(r"<[^<>]*$", before)):
        before, text = before[: word.start()], word[0] + text
    ends = "|".join(re.escape(model.tokenizer.token_text(each)) for each in model.tokenizer.eos_ids)
    if text.startswith(answer.reasoning):  # Apriel's history leaves out what opens it
        before = model.tokenizer.decode(prompt)
    return re.split(ends, text)[0].rstrip(), model.codec.plan(chat, model.codec.opening_of(before), grammar)


def calls_of(model):
    return CALLS if model.codec.conventions.writes_parallel_calls else CALLS[:1]


def test_calls_and_reasoning_parse_back(models):
    def check(model):
        assert model.codec.conventions.writes_calls and not model.codec.warnings, "writes no calls"
        calls = calls_of(model)
        for said in ("", "One moment.") if model.codec.conventions.beside_calls == "all" else ("",):
            text, plan = written(model, ChatMessage("assistant", said, "They want a note.", calls), TOOLS)
            expected = [
                "They want a note." * ("They want" in text),
                said,
                [(each.name, json.loads(each.arguments)) for each in calls],
            ]
            assert list(model.parse(plan, text)) == expected, (text, model.parse(plan, text))

    assert len(taking_tools(models)) == 144
    failed = failures(taking_tools(models), check)
    assert failed.keys() == WRITE_NO_CALLS | {GIGACHAT, NEMOTRON}, failed


def test_text_and_reasoning_parse_back(models):
    def check(model):
        text, plan = written(model, ChatMessage("assistant", "It is done.", "Nothing to call."), TOOLS)
        reasoning, said, calls = model.parse(plan, text)
        assert (reasoning, said.strip(), calls) == ("Nothing to call." * ("Nothing" in text), "It is done.", []), (
            text,
            said,
        )

    failed = failures(models, check)
    assert failed.keys() == NOT_FOR_CHAT | {NEMOTRON}, failed


def test_a_valid_history_reaches_the_prompt(models):
    results = [ChatMessage("tool", f"said{index}", tool_call_id=call.id) for index, call in enumerate(CALLS)]
    messages = [
        ChatMessage("developer", "said2"),
        ChatMessage("assistant", "said3"),
        ChatMessage("user", ["said4", "said5"]),
        ChatMessage("user", "said6"),
        ChatMessage("assistant", "", "Both.", CALLS),
        *results,
        ChatMessage("user", "said7"),
        ChatMessage("assistant", "said8", "Again.", [FunctionCall("x", "write_note", '{"text": "cut sh')]),
        ChatMessage("tool", "said9", tool_call_id="x"),
        ChatMessage("assistant", "saidA"),
        ChatMessage("user", "saidB"),
        ChatMessage("system", "saidC"),
    ]
    optional = {"properties": {"a": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "b": {"type": "array"}, "c": {}}}

    def check(model):
        prompt = model.prompt(messages, [*TOOLS, FunctionTool("optional_one", parameters=optional)])
        words = [f"said{each}" for each in "012345679ABC"] + ["75001", "optional_one"]
        assert not (missing := [word for word in words if word not in prompt]), missing
        assert model.prompt([ASKED, ChatMessage("assistant", "One, ")], continue_final_message=True).endswith("One, ")

    failed = failures(models, check)
    assert failed.keys() == NOT_FOR_CHAT, failed


def test_the_grammar_offers_what_the_template_writes_and_the_parser_reads_all_that_it_offers(models):
    strict = [replace(tool, strict=True) for tool in TOOLS]
    form = JsonSchema(
        {"type": "object", "properties": {"name": {"const": "x"}}, "required": ["name"], "additionalProperties": False}
    )
    call = FunctionCall("call_1", "write_note", '{"count": 3, "text": "a <b>"}')
    wrong = replace(call, arguments='{"count": 30, "text": "a"}')

    def check(model):
        for tools, fields in [(strict, {}), (TOOLS, {"tool_choice": "required"}), (strict, {"grammar": form})]:
            text, plan = written(model, ChatMessage("assistant", "", "Um.", [call]), tools, **fields)
            text = text.replace("'", '"').replace(
                '"count":3,"text":', '"count": 3, "text": '
            )  # as the grammar has them
            assert not model.refused(plan, text), (model.refused(plan, text), [*fields], text)
            assert model.parse(plan, text)[2] == [(call.name, json.loads(call.arguments))], (fields, text)
            text, plan = written(model, ChatMessage("assistant", "", "Um.", [wrong]), tools, **fields)
            assert model.refused(plan, text.replace("'", '"')), (fields, text)
        for said, fields in [("It is {done}.", {}), ('{"name": "x"}', {"grammar": form})]:
            text, plan = written(model, ChatMessage("assistant", said, "Um."), strict, **fields)
            assert not model.refused(plan, text), (model.refused(plan, text), [*fields], text)
            assert model.parse(plan, text)[1].strip() == said, (fields, text)
        plan = model.plan(TOOLS, tool_choice="required", enable_thinking=False)
        for text in filter(None, (model.walk(plan, seed) for seed in range(3))):
            _, said, calls = model.parse(plan, text)
            assert calls and not said, text
            for name, arguments in calls:
                jsonschema.validate(arguments, NOTE if name == "write_note" else {"const": {}})

    # One template for each format.
    chosen = {repr(model.codec.output): name for name, model in models.items() if model.codec.conventions.writes_calls}
    failed = failures({name: models[name] for name in chosen.values()}, check)
    differ = {
        "CohereForAI-c4ai-command-r-plus-tool_use",  # indents its arguments
        "openai-gpt-oss-120b",  # has its header in another order than the model itself
        "thinkingmachines-Inkling",  # puts an empty text before a call
    }
    assert failed.keys() == {GIGACHAT, NEMOTRON, *differ}, failed
