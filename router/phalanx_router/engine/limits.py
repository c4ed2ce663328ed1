"""The length limits that follow from the settings, the model and the cache."""

from collections.abc import Mapping
from dataclasses import dataclass

from phalanx.internal.errors import FatalError
from phalanx.internal.protocol import DEFAULT_PREFILL_TOKENS
from phalanx_router.options import LanguageModelOptions


@dataclass(frozen=True)
class Limits:
    max_input_tokens: int
    max_total_tokens: int


def resolve_limits(
    options: LanguageModelOptions,
    context_tokens: int,
    cache_tokens: int | None,
    only_pools: bool = False,
    decoder_start_tokens: int = 0,
) -> Limits:
    """The launcher also calls this before anything is loaded, when the cache's size may be unknown."""
    ceilings = {"the model's context": context_tokens}
    if cache_tokens is not None:
        ceilings["the KV cache (--max-batch-total-tokens)"] = cache_tokens
    for name, ceiling in ceilings.items():
        if (options.max_total_tokens or 0) > ceiling:
            raise FatalError(f"--max-total-tokens {options.max_total_tokens} is more than {name} holds: {ceiling}")
    if options.max_total_tokens is not None:
        ceilings = {"--max-total-tokens": options.max_total_tokens}
    name, max_total = min(ceilings.items(), key=lambda item: item[1])
    longest, wanted = max_total - (not only_pools) - decoder_start_tokens, options.max_input_length
    if decoder_start_tokens and (wanted or 0) > context_tokens // 2:
        raise FatalError(f"--max-input-length {wanted} is more than the model's encoder takes: {context_tokens // 2}")
    if (wanted or 0) > longest:
        problem = "is more than" if only_pools else "leaves no room for an answer within"
        raise FatalError(f"--max-input-length {wanted} {problem} {name}: {max_total}")
    return Limits(wanted or (min(longest, context_tokens // 2) if decoder_start_tokens else longest), max_total)


def check_step_limits(options: LanguageModelOptions, sized_for: Mapping[str, int]) -> None:
    """A GPU has kept only the memory that its own settings need, and a router that runs apart may have others."""
    planned = {
        "--max-batch-size": options.max_batch_size,
        "--max-batch-prefill-tokens": options.max_batch_prefill_tokens or DEFAULT_PREFILL_TOKENS["cuda"],
        "--speculate": options.max_draft_tokens,
    }
    for flag, most in sized_for.items():
        if planned[flag] > most:
            raise FatalError(f"the router has {flag} {planned[flag]}, but the shards have kept memory for {most}")
