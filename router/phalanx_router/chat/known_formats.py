"""Formats by name: for --tool-call-parser and --reasoning-parser, and for templates that do not write their own."""

from dataclasses import replace

from phalanx_router.chat.formats import CallFormat, LiteralArguments, Markers, OutputFormat, TagArguments

_PYTHON = LiteralArguments("()")
_ENVELOPE = '{"name": "${name}", "arguments": '


def _repeated(head: str, tail: str, arguments: LiteralArguments | TagArguments, gap: str = "") -> CallFormat:
    return CallFormat(head, tail + gap + head, tail, arguments)


def _within(opening: str, calls: CallFormat, closing: str) -> CallFormat:
    return replace(calls, first=opening + calls.first, last=calls.last + closing)


_JSON = LiteralArguments()
_JSON_LIST = _within("[", _repeated(_ENVELOPE, "}", _JSON, ", "), "]")
_PYTHON_LIST = CallFormat("[${name}", ", ${name}", "]", _PYTHON)
_DEEPSEEK = "<｜tool▁call▁begin｜>"
_KIMI = "<|tool_call_begin|>functions.${name}:${index}<|tool_call_argument_begin|>"
_MINIMAX = TagArguments('\n<parameter name="${key}">', "</parameter>")


def _deepseek(head: str, tail: str, gap: str) -> CallFormat:
    calls = _repeated(_DEEPSEEK + head, tail + "<｜tool▁call▁end｜>", _JSON, gap)
    return _within("<｜tool▁calls▁begin｜>", calls, "<｜tool▁calls▁end｜>")


# The names are vLLM's.
CALL_FORMATS = {
    "hermes": _repeated("<tool_call>" + _ENVELOPE, "}</tool_call>", _JSON, "\n"),
    "llama3_json": _repeated('{"name": "${name}", "parameters": ', "}", _JSON, "; "),
    "mistral": _repeated("[TOOL_CALLS]${name}[ARGS]", "", _JSON),
    "granite": _within("<|tool_call|>", _JSON_LIST, ""),
    "phi4_mini_json": _within("functools", _JSON_LIST, ""),
    "pythonic": replace(_PYTHON_LIST, only_at_start=True),
    "llama4_pythonic": _within("<|python_start|>", _PYTHON_LIST, "<|python_end|>"),
    "lfm2": _within("<|tool_call_start|>", _PYTHON_LIST, "<|tool_call_end|>"),
    "qwen3_coder": _repeated(
        "<tool_call>\n<function=${name}>",
        "\n</function>\n</tool_call>",
        TagArguments("\n<parameter=${key}>\n", "\n</parameter>"),
        "\n",
    ),
    "glm45": _repeated(
        "<tool_call>${name}\n",
        "</tool_call>",
        TagArguments("<arg_key>${key}</arg_key>\n<arg_value>", "</arg_value>\n"),
        "\n",
    ),
    "minimax_m2": _within(
        "<minimax:tool_call>",
        _repeated('\n<invoke name="${name}">', "\n</invoke>", _MINIMAX),
        "\n</minimax:tool_call>",
    ),
    "deepseek_v3": _deepseek("function<｜tool▁sep｜>${name}\n```json\n", "\n```", "\n"),
    "deepseek_v31": _deepseek("${name}<｜tool▁sep｜>", "", ""),
    "gemma4": _repeated("<|tool_call>call:${name}", "<tool_call|>", LiteralArguments(quote='<|"|>')),
    "kimi_k2": _within(
        "<|tool_calls_section_begin|>",
        _repeated(_KIMI, "<|tool_call_end|>", _JSON),
        "<|tool_calls_section_end|>",
    ),
    "openai": CallFormat("<|channel|>commentary to=functions.${name} <|constrain|>json<|message|>", None, ""),
}

REASONING_FORMATS = {
    "deepseek_r1": Markers("<think>", "</think>"),
    "qwen3": Markers("<think>", "</think>"),
    "mistral": Markers("[THINK]", "[/THINK]"),
    "gemma4": Markers("<|channel>thought\n", "<channel|>"),
    "seed_oss": Markers("<seed:think>", "</seed:think>"),
    "cohere": Markers("<|START_THINKING|>", "<|END_THINKING|>"),
    "apertus": Markers("<|inner_prefix|>", "<|inner_suffix|>"),
    "openai_gptoss": Markers("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
}

# What a template's source has if it expects these calls and does not write them itself.
CALL_SIGNS = {
    "<|tool_call|>": "granite",
    "functools[": "phi4_mini_json",
    "<|tool_list_start|>": "lfm2",
    "List of tools: [": "lfm2",
    "<tool_call>": "hermes",
}

# Fine-tunes often keep a template and lose its format, so these are read from every model.
COMMON_CALLS = (
    CALL_FORMATS["hermes"],
    _within("<|python_tag|>", CALL_FORMATS["llama3_json"], ""),
    replace(CALL_FORMATS["llama3_json"], only_at_start=True),
    replace(_repeated(_ENVELOPE, "}", _JSON, "; "), only_at_start=True),
    CALL_FORMATS["mistral"],
    _repeated("[TOOL_CALLS]${name}[CALL_ID]${id}[ARGS]", "", _JSON),
    _within("[TOOL_CALLS]", _JSON_LIST, ""),
    CALL_FORMATS["pythonic"],
)

# gpt-oss writes its headers in more ways than its template does: https://cookbook.openai.com/articles/openai-harmony
HARMONY = OutputFormat(
    CALL_FORMATS["openai"],
    REASONING_FORMATS["openai_gptoss"],
    Markers("<|channel|>final<|message|>", ""),
    "<|end|><|start|>assistant",
    other_calls=tuple(
        CallFormat(f"{head}${{any}}<|message|>", None, "")
        for channel in ("<|channel|>commentary", "<|channel|>analysis")
        for head in (f"{channel} to=functions.${{name}}", f"to=functions.${{name}}{channel}")
    ),
    framing=("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>${any}<|message|>"),
)
