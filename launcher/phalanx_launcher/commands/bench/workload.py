"""The requests that a benchmark sends."""

import random
from dataclasses import dataclass
from typing import Any

# Each is one token in common vocabularies.
_WORDS = """
    time year people way day man thing world life hand part child eye place work week case point number group
    problem fact water room money story month book job word side kind head house service friend power hour game
    line end member law car city name team minute idea body back face level office door health person art war
""".split()  # noqa: SIM905
_ORDINARY_TOKEN_IDS = range(1000, 30000)


@dataclass(frozen=True)
class Workload:
    prompt_tokens: tuple[int, int]  # lengths are drawn evenly between the two
    output_tokens: tuple[int, int]
    shared_prefix_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    prompts: str = "text"  # or "chat", or "ids"
    ignore_eos: bool = True

    @property
    def route(self) -> str:
        return "chat/completions" if self.prompts == "chat" else "completions"

    def bodies(self, model: str, count: int, rng: random.Random) -> list[dict[str, Any]]:
        """Prompts are random, so that a prefix cache helps only with the shared prefix."""
        pool = _ORDINARY_TOKEN_IDS if self.prompts == "ids" else _WORDS
        prefix = rng.choices(pool, k=self.shared_prefix_tokens)
        common = {
            "model": model,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "stream": True,
            "stream_options": {"include_usage": True},
            **({"ignore_eos": True} if self.ignore_eos else {}),
        }
        prompts = (prefix + rng.choices(pool, k=rng.randint(*self.prompt_tokens)) for _ in range(count))
        return [{**common, **self._input(prompt), "max_tokens": rng.randint(*self.output_tokens)} for prompt in prompts]

    def _input(self, prompt: list[Any]) -> dict[str, Any]:
        if self.prompts == "chat":
            return {"messages": [{"role": "user", "content": " ".join(prompt)}]}
        return {"prompt": prompt if self.prompts == "ids" else " ".join(prompt)}
