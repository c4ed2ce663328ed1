"""ModernBERT: pre-norm blocks with RoPE and a gated MLP, most of which see only a window to either side."""

from functools import partial

from phalanx_shard.layers.attention import Attention, Heads, Sight
from phalanx_shard.layers.decoder import Block
from phalanx_shard.layers.embedding import Embedding
from phalanx_shard.layers.encoder import Encoder
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.mlp import Mlp
from phalanx_shard.layers.norm import NoNorm, layer_norm
from phalanx_shard.layers.pooler import HeadLayer, Pooler, dense
from phalanx_shard.layers.rotary import rotary_table
from phalanx_shard.loader.weight_loader import WeightLoader


def build(loader: WeightLoader) -> Encoder:
    config, hidden, inner = loader.config, loader.config.hidden_size, loader.config.count("intermediate_size")
    root = "" if "final_norm.weight" in loader.checkpoint else "model."
    norm = partial(layer_norm, loader, eps=config.number("norm_eps"), bias=config.get("norm_bias", False))
    reach, scale = config.count("local_attention") // 2, config.head_size**-0.5
    whole = Heads(scale, rotary=rotary_table(loader, config.rope), sight=Sight.SEQUENCE)
    near = Heads(scale, rotary=rotary_table(loader, config.window_rope), window=reach + 1, sight=Sight.NEIGHBOURS)

    def block(index: int) -> Block:
        name, layer = f"{root}layers.{index}", partial(Projection, bias=config.get("attention_bias", False))
        slides = index % config.count("global_attn_every_n_layers") > 0
        slides = config.layer_types[index] == "sliding_attention" if config.get("layer_types") else slides
        query, key, value = layer(f"{name}.attn.Wqkv", 3 * hidden, hidden).split(hidden, hidden, hidden)
        output = layer(f"{name}.attn.Wo", hidden, hidden)
        attention = Attention(loader, query, key, value, output, near if slides else whole)
        layer = partial(Projection, bias=config.get("mlp_bias", False))
        gate, up = layer(f"{name}.mlp.Wi", 2 * inner, hidden).split(inner, inner)
        down = layer(f"{name}.mlp.Wo", hidden, inner)
        mlp = Mlp(loader, config.get("hidden_activation"), gate=gate, up=up, down=down)
        return Block(norm(f"{name}.attn_norm") if index else NoNorm(), attention, norm(f"{name}.mlp_norm"), mlp)

    def classifier() -> list[HeadLayer]:
        assert config.pooling is not None
        first, head_norm = Projection("head.dense", hidden, hidden, config.get("classifier_bias")), norm("head.norm")
        return [
            dense(loader, first, config.get("classifier_activation")),
            lambda x: head_norm(x, None)[0],
            dense(loader, Projection("classifier", len(config.pooling.labels), hidden, bias=True)),
        ]

    return Encoder(
        Embedding(loader, f"{root}embeddings.tok_embeddings", config.vocab_size),
        [block(index) for index in range(config.num_layers)],
        norm(f"{root}final_norm"),
        head=None,
        embedding_norm=norm(f"{root}embeddings.norm"),
        pooler=Pooler(loader, classifier),
    )
