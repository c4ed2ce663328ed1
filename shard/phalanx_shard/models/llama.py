"""Llama 1 to 3, and models of the same shape such as SmolLM2."""

from functools import partial

from phalanx_shard.layers.attention import Attention
from phalanx_shard.layers.decoder import Block, Decoder
from phalanx_shard.layers.embedding import Embedding, output_head
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.mlp import Mlp
from phalanx_shard.layers.norm import rms_norm
from phalanx_shard.layers.rank import Rank
from phalanx_shard.layers.rotary import rotary_table


def build(rank: Rank) -> Decoder:
    config = rank.config
    hidden, inner = config.hidden_size, config.count("intermediate_size")
    query_width, kv_width = config.num_heads * config.head_size, config.num_kv_heads * config.head_size
    attention_layer = partial(Projection, bias=config.get("attention_bias", False))
    mlp_layer = partial(Projection, bias=config.get("mlp_bias", False))
    norm = partial(rms_norm, rank, eps=config.get("rms_norm_eps"))
    rotary = rotary_table(rank)

    def block(name: str) -> Block:
        attention = Attention(
            rank,
            query=attention_layer(f"{name}.self_attn.q_proj", query_width, hidden),
            key=attention_layer(f"{name}.self_attn.k_proj", kv_width, hidden),
            value=attention_layer(f"{name}.self_attn.v_proj", kv_width, hidden),
            output=attention_layer(f"{name}.self_attn.o_proj", hidden, query_width),
            scale=config.head_size**-0.5,
            rotary=rotary,
        )
        mlp = Mlp(
            rank,
            config.get("hidden_act"),
            gate=mlp_layer(f"{name}.mlp.gate_proj", inner, hidden),
            up=mlp_layer(f"{name}.mlp.up_proj", inner, hidden),
            down=mlp_layer(f"{name}.mlp.down_proj", hidden, inner),
        )
        return Block(norm(f"{name}.input_layernorm"), attention, norm(f"{name}.post_attention_layernorm"), mlp)

    embedding = Embedding(rank, "model.embed_tokens", config.vocab_size)
    blocks = [block(f"model.layers.{index}") for index in range(config.num_layers)]
    return Decoder(embedding, blocks, norm("model.norm"), output_head(rank, "lm_head", embedding))
