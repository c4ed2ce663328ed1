"""Llama 1 to 3, and models of the same shape such as SmolLM2. Its relatives override what they do differently."""

from functools import partial

from phalanx_shard.layers.attention import AnyAttention, Attention, Heads
from phalanx_shard.layers.decoder import Block, Decoder
from phalanx_shard.layers.embedding import Embedding, token_tables
from phalanx_shard.layers.expert_weights import USUAL_LAYERS, read_experts
from phalanx_shard.layers.experts import ExpertRouting, Experts, SharedExpert
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.mlp import Mlp
from phalanx_shard.layers.norm import Norm, rms_norm
from phalanx_shard.layers.pooler import HeadLayer, Pooler, dense, logit_difference
from phalanx_shard.layers.rotary import rotary_table
from phalanx_shard.loader.weight_loader import WeightLoader

# Where the text model and its head may be. A multimodal checkpoint's other weights are never read.
_ROOTS = [("model", "lm_head"), ("language_model.model", "language_model.lm_head"), ("model.language_model", "lm_head")]
_ROOTS += [("model.text_model", "lm_head")]


class Llama:
    """A method's `name` is that of its layer in the checkpoint, and `index` counts the blocks."""

    def __init__(self, loader: WeightLoader) -> None:
        self.loader, self.config = loader, loader.config
        self.hidden = loader.config.hidden_size
        self.rotary = rotary_table(loader, loader.config.rope, self.rotated_head_size())

    def decoder(self) -> Decoder:
        root, head_name = self.roots()
        table, head = f"{root}.embed_tokens", None
        if self.config.can_sample and not (self.config.pooling and self.loader.checkpoint.lacks_wrapper):
            embedding, head = token_tables(self.loader, table, head_name)
        else:
            embedding = Embedding(self.loader, table, self.config.vocab_size)
        pooler = Pooler(self.loader, partial(self.classifier, table, head_name)) if self.config.pooling else None
        return Decoder(embedding, self.blocks(root), self.norm(f"{root}.norm"), head, pooler=pooler)

    def classifier(self, table: str, head_name: str) -> list[HeadLayer]:
        pooling = self.config.pooling
        assert pooling is not None
        if pooling.score_ids:
            stored = head_name if f"{head_name}.weight" in self.loader.checkpoint else table
            return [logit_difference(self.loader, stored, pooling.score_ids)]
        has_bias = pooling.output == "token_scores"
        return [dense(self.loader, Projection("score", len(pooling.labels), self.hidden, has_bias))]

    def roots(self) -> tuple[str, str]:
        return next((names for names in _ROOTS if f"{names[0]}.norm.weight" in self.loader.checkpoint), _ROOTS[0])

    def rotated_head_size(self) -> int:
        return self.config.head_size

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

    def attention(self, name: str, index: int) -> AnyAttention:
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
        return self.gated_mlp(f"{block_name}.mlp", self.config.count("intermediate_size"))

    def gated_mlp(self, name: str, inner: int) -> Mlp:
        layer = partial(Projection, bias=self.config.get("mlp_bias", False))
        return Mlp(
            self.loader,
            self.activation(),
            gate=layer(f"{name}.gate_proj", inner, self.hidden),
            up=layer(f"{name}.up_proj", inner, self.hidden),
            down=layer(f"{name}.down_proj", self.hidden, inner),
        )

    def experts(
        self,
        name: str,
        inner: int,
        routing: ExpertRouting,
        shared: SharedExpert | None = None,
        layers: tuple[str, str, str] = USUAL_LAYERS,
    ) -> Experts:
        router = Projection(f"{name}.gate", self.config.count("num_experts"), self.hidden)
        stacks = read_experts(self.loader, f"{name}.experts", router.out_features, inner, layers)
        return Experts(self.loader, router, routing, stacks, self.activation(), shared)

    def routing(self, normalize: bool) -> ExpertRouting:
        return ExpertRouting(self.config.count("num_experts_per_tok"), normalize)

    def activation(self) -> str:
        return str(self.config.get("hidden_act"))


def build(loader: WeightLoader) -> Decoder:
    return Llama(loader).decoder()
