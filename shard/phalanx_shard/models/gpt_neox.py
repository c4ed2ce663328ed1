"""GPT-NeoX and Pythia: attention and MLP in parallel, and partial RoPE."""

from functools import partial

from phalanx_shard.layers.attention import Attention, Heads
from phalanx_shard.layers.decoder import Block, Decoder, ParallelBlock
from phalanx_shard.layers.embedding import token_tables
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.mlp import Mlp
from phalanx_shard.layers.norm import layer_norm
from phalanx_shard.layers.rotary import rotary_table
from phalanx_shard.loader.weight_loader import WeightLoader


def build(loader: WeightLoader) -> Decoder:
    config = loader.config
    hidden, inner, bias = config.hidden_size, config.count("intermediate_size"), config.get("attention_bias")
    norm = partial(layer_norm, loader, eps=config.number("layer_norm_eps"))
    heads = Heads(scale=config.head_size**-0.5, rotary=rotary_table(loader, config.rope))
    kind = ParallelBlock if config.get("use_parallel_residual") else Block

    def block(name: str) -> Block:
        fused = Projection(f"{name}.attention.query_key_value", 3 * hidden, hidden, bias)
        query, key, value = fused.deinterleave(3, config.head_size)
        output = Projection(f"{name}.attention.dense", hidden, hidden, bias)
        mlp = Mlp(
            loader,
            config.get("hidden_act"),
            up=Projection(f"{name}.mlp.dense_h_to_4h", inner, hidden, bias=True),
            down=Projection(f"{name}.mlp.dense_4h_to_h", hidden, inner, bias=True),
        )
        attention = Attention(loader, query, key, value, output, heads)
        return kind(norm(f"{name}.input_layernorm"), attention, norm(f"{name}.post_attention_layernorm"), mlp)

    embedding, head = token_tables(loader, "gpt_neox.embed_in", "embed_out")
    blocks = [block(f"gpt_neox.layers.{index}") for index in range(config.num_layers)]
    return Decoder(embedding, blocks, norm("gpt_neox.final_layer_norm"), head)
