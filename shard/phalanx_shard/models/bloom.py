"""BLOOM: ALiBi in place of position embeddings, and a norm after the embedding."""

from functools import partial

from phalanx.internal.errors import FatalError
from phalanx_shard.layers.attention import Attention, Heads
from phalanx_shard.layers.decoder import Block, Decoder
from phalanx_shard.layers.embedding import token_tables
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.mlp import Mlp
from phalanx_shard.layers.norm import layer_norm
from phalanx_shard.loader.weight_loader import WeightLoader


def build(loader: WeightLoader) -> Decoder:
    config, hidden = loader.config, loader.config.hidden_size
    if config.get("apply_residual_connection_post_layernorm"):
        raise FatalError("config.json sets apply_residual_connection_post_layernorm, which is not supported")
    layer = partial(Projection, bias=True)
    norm = partial(layer_norm, loader, eps=config.number("layer_norm_epsilon"))
    heads = Heads(scale=config.head_size**-0.5, alibi_slopes=_slopes(config.num_heads))
    # The original checkpoints were saved without the model's outer wrapper.
    root = "" if "ln_f.weight" in loader.checkpoint else "transformer."

    def block(name: str) -> Block:
        fused = layer(f"{name}.self_attention.query_key_value", 3 * hidden, hidden)
        query, key, value = fused.deinterleave(3, config.head_size)
        attention = Attention(loader, query, key, value, layer(f"{name}.self_attention.dense", hidden, hidden), heads)
        up = layer(f"{name}.mlp.dense_h_to_4h", 4 * hidden, hidden)
        mlp = Mlp(loader, "gelu_new", up=up, down=layer(f"{name}.mlp.dense_4h_to_h", hidden, 4 * hidden))
        return Block(norm(f"{name}.input_layernorm"), attention, norm(f"{name}.post_attention_layernorm"), mlp)

    embedding, head = token_tables(loader, f"{root}word_embeddings", "lm_head")
    return Decoder(
        embedding,
        [block(f"{root}h.{index}") for index in range(config.num_layers)],
        norm(f"{root}ln_f"),
        head,
        embedding_norm=norm(f"{root}word_embeddings_layernorm"),
    )


def _slopes(num_heads: int) -> list[float]:
    """A geometric series down to 2 ** -8 for a power of two of the heads. The rest fall in between its first terms."""
    power = 1 << (num_heads.bit_length() - 1)
    steps = [*range(1, power + 1), *(index + 0.5 for index in range(num_heads - power))]
    return [2 ** (-8 * step / power) for step in steps]
