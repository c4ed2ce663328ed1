"""T5, Flan-T5 and mT5: an encoder and a decoder with relative position biases, and scores that are not scaled."""

from dataclasses import replace
from functools import partial

from phalanx_shard.layers.attention import Attention, Heads, Sight
from phalanx_shard.layers.decoder import Block
from phalanx_shard.layers.distance_bias import distance_bias
from phalanx_shard.layers.embedding import Embedding, token_tables
from phalanx_shard.layers.encoder import Encoder
from phalanx_shard.layers.encoder_decoder import CrossAttention, CrossBlock, EncoderDecoder
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.mlp import Mlp
from phalanx_shard.layers.norm import rms_norm, rms_norm_by
from phalanx_shard.layers.pooler import Pooler
from phalanx_shard.loader.weight_loader import WeightLoader


class T5:
    def __init__(self, loader: WeightLoader) -> None:
        self.loader, self.config, self.hidden = loader, loader.config, loader.config.hidden_size
        self.norm = partial(rms_norm, loader, eps=self.config.number("layer_norm_epsilon"))
        self.table = "shared" if "shared.weight" in loader.checkpoint else "encoder.embed_tokens"

    def encoder(self, embedding: Embedding) -> Encoder:
        heads, blocks = self.heads("encoder", Sight.SEQUENCE), []
        for name in (f"encoder.block.{index}.layer" for index in range(self.config.num_layers)):
            attention = Attention(self.loader, *self.projections(f"{name}.0.SelfAttention"), heads)
            first, second = (self.norm(f"{name}.{number}.layer_norm") for number in range(2))
            blocks.append(Block(first, attention, second, self.mlp(f"{name}.1.DenseReluDense")))
        pooler = Pooler(self.loader, list) if self.config.pooling else None
        return Encoder(embedding, blocks, self.norm("encoder.final_layer_norm"), head=None, pooler=pooler)

    def encoder_decoder(self) -> EncoderDecoder:
        config, heads, blocks = self.config, self.heads("decoder", Sight.EARLIER), list[Block]()
        for index in range(config.count("num_decoder_layers", config.stored_layers)):
            name = f"decoder.block.{index}.layer"
            attention = Attention(self.loader, *self.projections(f"{name}.0.SelfAttention"), heads)
            cross = CrossAttention(self.loader, *self.projections(f"{name}.1.EncDecAttention"), scale=1)
            first, second, third = (self.norm(f"{name}.{number}.layer_norm") for number in range(3))
            blocks.append(CrossBlock(first, attention, third, self.mlp(f"{name}.2.DenseReluDense"), second, cross))
        norm = self.norm("decoder.final_layer_norm")
        if config.get("scale_decoder_outputs", config.get("tie_word_embeddings")):
            norm = rms_norm_by(self.loader, norm.spec.weight.float() * self.hidden**-0.5, norm.spec.eps)
        embedding, head = token_tables(self.loader, self.table, "lm_head")
        return EncoderDecoder(embedding, blocks, norm, head, encoder=self.encoder(embedding))

    def heads(self, stack: str, sight: Sight) -> Heads:
        """All of a stack's blocks use the first one's bias."""
        name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        farthest = self.config.count("relative_attention_max_distance")
        return Heads(
            1.0, sight=sight, distance_bias=distance_bias(self.loader, name, farthest, sight is Sight.SEQUENCE)
        )

    def projections(self, name: str) -> tuple[Projection, Projection, Projection, Projection]:
        query, key, value = (Projection(f"{name}.{part}", self.config.query_width, self.hidden) for part in "qkv")
        return query, key, value, Projection(f"{name}.o", self.hidden, self.config.query_width)

    def mlp(self, name: str) -> Mlp:
        kind, inner = str(self.config.get("feed_forward_proj")), self.config.count("intermediate_size")
        activation = self.config.get("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.split("-")[-1])
        up, down = Projection(f"{name}.wi", inner, self.hidden), Projection(f"{name}.wo", self.hidden, inner)
        if not self.config.get("is_gated_act", kind.startswith("gated-")):
            return Mlp(self.loader, activation, up=up, down=down)
        gate, up = (replace(up, name=f"{name}.wi_{number}") for number in range(2))
        return Mlp(self.loader, activation, gate=gate, up=up, down=down)


def build(loader: WeightLoader) -> Encoder | EncoderDecoder:
    model = T5(loader)
    if loader.config.is_encoder:
        return model.encoder(Embedding(loader, model.table, loader.config.vocab_size))
    return model.encoder_decoder()
