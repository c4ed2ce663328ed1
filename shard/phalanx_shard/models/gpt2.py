"""GPT-2: learned positions, fused and transposed weights, and biases everywhere."""

from functools import partial

from phalanx_shard.layers.attention import Attention, Heads
from phalanx_shard.layers.decoder import Block, Decoder
from phalanx_shard.layers.embedding import Embedding, token_tables
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.mlp import Mlp
from phalanx_shard.layers.norm import layer_norm
from phalanx_shard.loader.weight_loader import WeightLoader


def build(loader: WeightLoader) -> Decoder:
    config = loader.config
    hidden, inner = config.hidden_size, config.count("n_inner", 4 * config.hidden_size)
    layer = partial(Projection, bias=True, transposed=True)
    norm = partial(layer_norm, loader, eps=config.number("layer_norm_epsilon"))
    # The original checkpoints were saved without the model's outer wrapper.
    root = "" if "ln_f.weight" in loader.checkpoint else "transformer."

    def block(index: int) -> Block:
        name = f"{root}h.{index}"
        scale = config.head_size**-0.5 if config.get("scale_attn_weights") else 1.0
        if config.get("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1
        query, key, value = layer(f"{name}.attn.c_attn", 3 * hidden, hidden).split(hidden, hidden, hidden)
        output = layer(f"{name}.attn.c_proj", hidden, hidden)
        attention = Attention(loader, query, key, value, output, Heads(scale))
        mlp = Mlp(
            loader,
            config.get("activation_function"),
            up=layer(f"{name}.mlp.c_fc", inner, hidden),
            down=layer(f"{name}.mlp.c_proj", hidden, inner),
        )
        return Block(norm(f"{name}.ln_1"), attention, norm(f"{name}.ln_2"), mlp)

    embedding, head = token_tables(loader, f"{root}wte", "lm_head")
    return Decoder(
        embedding,
        [block(index) for index in range(config.num_layers)],
        norm(f"{root}ln_f"),
        head,
        position_embedding=Embedding(loader, f"{root}wpe", config.max_positions),
    )
