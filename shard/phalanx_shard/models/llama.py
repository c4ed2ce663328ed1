"""Llama 1 to 3, and models of the same shape such as SmolLM2. Its relatives override what they do differently."""

from functools import partial

from phalanx_shard.layers.attention import Attention, Heads
from phalanx_shard.layers.decoder import Block, Decoder
from phalanx_shard.layers.embedding import token_tables
from phalanx_shard.layers.experts import Experts
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.mlp import Mlp
from phalanx_shard.layers.norm import Norm, rms_norm
from phalanx_shard.layers.rotary import rotary_table
from phalanx_shard.loader.weight_loader import WeightLoader


class Llama:
    """A method's `name` is that of its layer in the checkpoint, and `index` counts the blocks."""

    def __init__(self, loader: WeightLoader) -> None:
        self.loader, self.config = loader, loader.config
        self.hidden = loader.config.hidden_size
        self.rotary = rotary_table(loader, loader.config.rope)

    def decoder(self) -> Decoder:
        embedding, head = token_tables(self.loader, "model.embed_tokens", "lm_head")
        return Decoder(embedding, self.blocks("model"), self.norm("model.norm"), head)

    def blocks(self, root: str) -> list[Block]:
        return [self.block(f"{root}.layers.{index}", index) for index in range(self.config.num_layers)]

    def block(self, name: str, index: int) -> Block:
        return Block(
            self.norm(f"{name}.input_layernorm"),
            self.attention(f"{name}.self_attn", index),
            self.norm(f"{name}.post_attention_layernorm"),
            self.mlp(name, index),
        )

    def norm(self, name: str) -> Norm:
        return rms_norm(self.loader, name, self.config.number("rms_norm_eps"))

    def attention(self, name: str, index: int) -> Attention:
        bias = self.config.get("attention_bias", False)
        output = Projection(f"{name}.o_proj", self.hidden, self.config.query_width, bias)
        return Attention(self.loader, *self.qkv(name, bias), output, self.heads(name, index))

    def qkv(self, name: str, bias: bool) -> tuple[Projection, Projection, Projection]:
        layer = partial(Projection, in_features=self.hidden, bias=bias)
        query = layer(f"{name}.q_proj", self.config.query_width)
        return query, layer(f"{name}.k_proj", self.config.kv_width), layer(f"{name}.v_proj", self.config.kv_width)

    def heads(self, name: str, index: int) -> Heads:
        return Heads(scale=self.config.head_size**-0.5, rotary=self.rotary)

    def mlp(self, block_name: str, index: int) -> Mlp | Experts:
        inner = self.config.count("intermediate_size")
        layer = partial(Projection, bias=self.config.get("mlp_bias", False))
        return Mlp(
            self.loader,
            self.activation(),
            gate=layer(f"{block_name}.mlp.gate_proj", inner, self.hidden),
            up=layer(f"{block_name}.mlp.up_proj", inner, self.hidden),
            down=layer(f"{block_name}.mlp.down_proj", self.hidden, inner),
        )

    def activation(self) -> str:
        return str(self.config.get("hidden_act"))


def build(loader: WeightLoader) -> Decoder:
    return Llama(loader).decoder()
