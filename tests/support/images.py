"""Pictures that the tests draw, tiny vision models, and what transformers makes of both."""

import base64
import io
import json

import torch
import transformers
from PIL import Image, ImageDraw, ImageOps

from tests.support import checkpoints
from tests.support.families import write_case

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE, OPEN, CLOSE = range(checkpoints.TOKENIZER_SIZE, checkpoints.TOKENIZER_SIZE + 3)
_PLACES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ PLACEHOLDER if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# The special tokens from IMAGE on, what the template writes, the outer config, and the image processor's.
_TILES = (
    ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_PLACES],
    "<image>",
    {"image_token_id": IMAGE, "scale_factor": 2},
    {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 64},
        "max_image_size": {"longest_edge": 32},
    },
)
_GRID = (
    ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "<|vision_start|><|image_pad|><|vision_end|>",
    {"image_token_id": IMAGE, "vision_start_token_id": OPEN, "vision_end_token_id": CLOSE, "video_token_id": CLOSE + 1},
    {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "size": {"shortest_edge": 256, "longest_edge": 5000},
    },
)
_SQUARE = (
    ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "<start_of_image>",
    {"image_token_index": IMAGE, "boi_token_index": OPEN, "eoi_token_index": CLOSE, "mm_tokens_per_image": 64},
    {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
)
VISION_CASES = {"Idefics3": _TILES, "SmolVLM": _TILES, "Qwen3VL": _GRID, "Qwen3_5": _GRID, "Gemma3": _SQUARE}


def write_vision_model(directory, case):
    specials, placeholder, outer, processor = VISION_CASES[case]
    write_case(directory, case, outer=outer)
    template = _TEMPLATE.replace("PLACEHOLDER", repr(placeholder))
    checkpoints.write_tokenizer(directory, more_specials=specials)
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return directory


def picture(width=90, height=60, colour="red", shape="ellipse", mode="RGB"):
    image = Image.new("RGBA", (width, height), (255, 255, 255, 0 if mode == "RGBA" else 255))
    getattr(ImageDraw.Draw(image), shape)((width // 5, height // 5, width * 2 // 3, height * 4 // 5), fill=colour)
    return image.convert(mode)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def user(*parts):
    """An OpenAI message of texts and image files."""
    image = lambda file: {"type": "image_url", "image_url": {"url": data_url(file)}}  # noqa: E731
    return {
        "role": "user",
        "content": [image(each) if isinstance(each, bytes) else {"type": "text", "text": each} for each in parts],
    }


class ReferenceVision:
    """transformers' model with its processor's own image tokens. Whole processors would need torchvision for video."""

    def __init__(self, directory):
        self.model = checkpoints.load_reference(directory)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(directory)
        config = self.model.config
        if config.model_type == "gemma3":
            names = ("image_token", "boi_token", "eoi_token")
            tokens = dict(zip(names, _SQUARE[0], strict=True))
            self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
                directory, extra_special_tokens=tokens
            )
            images = transformers.Gemma3ImageProcessorPil.from_pretrained(directory)
            self.processor = transformers.Gemma3Processor(images, self.tokenizer, image_seq_length=64)
        elif "qwen" in config.model_type:
            self.processor, self._images = None, transformers.Qwen2VLImageProcessorPil.from_pretrained(directory)
        else:
            images = transformers.Idefics3ImageProcessorPil.from_pretrained(directory)
            tokens = (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2
            self.processor = transformers.Idefics3Processor(images, self.tokenizer, image_seq_len=tokens)

    def inputs(self, messages):
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        files = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts if "image_url" in part]
        images = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))) for file in files]
        spelled = json.loads(json.dumps(messages).replace('"type": "image_url"', '"type": "image"'))
        text = self.tokenizer.apply_chat_template(spelled, tokenize=False, add_generation_prompt=True)
        if self.processor is not None:
            return dict(self.processor(images=[images], text=text, return_tensors="pt", add_special_tokens=False))
        inputs = dict(self._images(images=images, return_tensors="pt"))
        first, *rest = text.split("<|image_pad|>")
        counts = (inputs["image_grid_thw"].prod(dim=1) // self._images.merge_size**2).tolist()
        text = first + "".join("<|image_pad|>" * count + after for count, after in zip(counts, rest, strict=True))
        ids = torch.tensor([self.tokenizer.encode(text, add_special_tokens=False)])
        return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int()}

    @torch.inference_mode()
    def greedy(self, messages, new_tokens):
        """The prompt's length, and the logprobs of the answer's tokens and its text."""
        inputs = self.inputs(messages)
        options = {"max_new_tokens": new_tokens, "do_sample": False, "output_logits": True, "pad_token_id": 0}
        options["suppress_tokens"] = list(range(len(self.tokenizer), self.model.config.get_text_config().vocab_size))
        output = self.model.generate(**inputs, **options, return_dict_in_generate=True)
        length = inputs["input_ids"].shape[1]
        ids = output.sequences[0, length:]
        logprobs = torch.cat(output.logits)[:, : len(self.tokenizer)].log_softmax(dim=1).gather(1, ids[:, None])[:, 0]
        return length, logprobs, self.tokenizer.decode(ids, skip_special_tokens=True)
