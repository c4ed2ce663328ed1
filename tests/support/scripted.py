"""A real router in a thread, in front of a model that says what a test tells it to."""

import asyncio
import json
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.grammars import compile_grammar, load_vocabulary, read_tokenizer
from phalanx.internal.protocol import PROBE_ADMISSION, TOKENS_PER_BLOCK
from tests.support.fake_shard import fake_router, next_token

CONTEXT_TOKENS = 1 << 18
END = "<|im_end|>"
TEMPLATE = r"""
{%- if tools %}
    {{- "<|im_start|>system\n" }}
    {%- for tool in tools %}{{ tool | tojson ~ "\n" }}{% endfor %}
    {{- "<|im_end|>\n" }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == "tool" %}
        {{- "<|im_start|>user\n<tool_response>\n" ~ message.content ~ "\n</tool_response>" }}
    {%- else %}
        {{- "<|im_start|>" ~ message.role ~ "\n" }}
        {%- if message.reasoning_content %}{{ "<think>\n" ~ message.reasoning_content ~ "\n</think>\n\n" }}{% endif %}
        {{- message.content }}
        {%- for call in message.tool_calls or [] %}
            {{- "\n" if message.content or not loop.first }}
            {{- "<tool_call>\n" ~ call.function | tojson ~ "\n</tool_call>" }}
        {%- endfor %}
    {%- endif %}
    {{- "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|im_start|>assistant\n" }}
    {%- if enable_thinking is false %}{{ "<think>\n\n</think>\n\n" }}{% endif %}
{%- endif %}
"""
IMAGE, IMAGE_CELL_SIDE = "<|image|>", 30
# The same, for a model that takes images.
IMAGE_TEMPLATE = (
    "{%- macro shown(content) %}{% if content is string %}{{ content }}{% else %}{% for part in content %}"
    f"{{{{ '{IMAGE}' if part.type == 'image' else part.text }}}}"
    "{% endfor %}{% endif %}{% endmacro %}"
    + TEMPLATE.replace("~ message.content", "~ shown(message.content)").replace(
        "{{- message.content }}", "{{- shown(message.content) }}"
    )
)


def write_byte_tokenizer(directory, template=TEMPLATE, ends=(END,), special=("<|im_start|>",), added=(), **config):
    """One token for each byte, and one for each of these."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*ends, *special])
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {"eos_token": ends[0], "chat_template": template, **config}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": [*map(tokenizer.token_to_id, ends)]}))
    return directory


def write_image_tokenizer(directory):
    """Returns the layout for its shards: a token for each square of `IMAGE_CELL_SIDE` pixels."""
    write_byte_tokenizer(directory, IMAGE_TEMPLATE, special=("<|im_start|>", IMAGE))
    token_id = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json")).token_to_id(IMAGE)
    grid = pb.ImageGrid(cell_side=IMAGE_CELL_SIDE, least_pixels=IMAGE_CELL_SIDE**2, most_pixels=1 << 20)
    return pb.ImageLayout(token_id=token_id, placeholder_id=token_id, grid=grid)


class Speaker:
    """Says `answer(prompt)`, and fails if the request's grammar forbids that."""

    def __init__(self, tokenizer, answer):
        self.prompts = []
        self._tokenizer, self._answer = tokenizer, answer
        self._vocabulary = load_vocabulary(read_tokenizer(tokenizer.path), sorted(tokenizer.eos_ids))
        self._texts = {}  # by seed and prompt, which outlive an admission
        self._scripts = {}  # by admission

    def __call__(self, sequence):
        if sequence.id == PROBE_ADMISSION:
            return next_token(sequence.token_ids)
        if sequence.id not in self._scripts:
            self._scripts[sequence.id] = self._script(sequence)
        script = self._scripts[sequence.id]
        return script[min(len(sequence.token_ids) - sequence.prompt_tokens, len(script) - 1)]

    def _script(self, sequence):
        tokenizer, length = self._tokenizer, sequence.prompt_tokens
        prompt, said = tokenizer.decode(sequence.token_ids[:length]), list(sequence.token_ids[length:])
        if not said:
            self.prompts.append(prompt)
            self._texts[sequence.sampling.seed, prompt] = self._answer(prompt)
        text = self._texts[sequence.sampling.seed, prompt]
        script = tokenizer.guard.encode(text)
        if script[: len(said)] != said:  # the router has ended its reasoning
            script = said + tokenizer.guard.encode(text.partition("</think>")[2].lstrip())
        if (grammar := sequence.sampling.grammar) and (
            rest := refused_part(tokenizer, self._vocabulary, grammar, script)
        ):
            raise ValueError(f"the scripted model may not write {rest!r}")
        return [*script, min(tokenizer.eos_ids)]


def refused_part(tokenizer, vocabulary, grammar, ids):
    """The text from where the grammar parts with these tokens. Empty if it allows them as a whole answer."""
    matcher = compile_grammar(vocabulary, grammar)
    return tokenizer.decode(ids[matcher.try_consume_tokens(ids) :]) or ("" if matcher.is_accepting() else "the end")


def speak(router, answer):
    """Returns the list that the prompts are added to."""
    speaker = Speaker(router.model.tokenizer, answer)
    for shard in router.shards:
        shard.speaker = speaker
    return speaker.prompts


@contextmanager
def scripted_server(answer, takes_images=False, **settings):
    started = Future()

    async def serve(directory):
        sizes = {"context_tokens": CONTEXT_TOKENS, "num_blocks": 2 * CONTEXT_TOKENS // TOKENS_PER_BLOCK}
        layout = write_image_tokenizer(directory) if takes_images else None
        async with fake_router(directory, model_ids=("scripted",), image_layout=layout, **sizes | settings) as router:
            url, stop = f"http://127.0.0.1:{router.ports['port']}", asyncio.Event()
            server = SimpleNamespace(url=url, address=router.address, prompts=speak(router, answer))
            started.set_result((server, asyncio.get_running_loop(), stop))
            await stop.wait()

    def run(directory):
        try:
            asyncio.run(serve(directory))
        except BaseException as error:
            if started.done():
                raise
            started.set_exception(error)

    with TemporaryDirectory() as directory:
        thread = threading.Thread(target=run, args=[write_byte_tokenizer(Path(directory))])
        thread.start()
        server, loop, stop = started.result()
        try:
            yield server
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()
