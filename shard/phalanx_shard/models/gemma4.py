"""Gemma 4's text model. Its global blocks have wider heads, and its last blocks may read earlier ones' caches.

The small models give every block an embedding of its own, and the MoE model has experts beside each block's MLP.
"""

from dataclasses import replace

from phalanx.internal.errors import FatalError
from phalanx_shard.layers.attention import Attention, Heads
from phalanx_shard.layers.decoder import Block, Decoder
from phalanx_shard.layers.embedding import token_tables
from phalanx_shard.layers.expert_weights import read_experts
from phalanx_shard.layers.experts import ExpertRouting, Experts
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.norm import head_and_value_norms, rms_norm_by
from phalanx_shard.layers.per_layer_embedding import PerLayerEmbedding, PerLayerGate
from phalanx_shard.layers.rotary import rotary_table
from phalanx_shard.layers.scaled_block import LayerScale, ScaledBlock, SideExperts
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.llama import Llama


class Gemma4(Llama):
    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader)
        self.window_rotary = rotary_table(loader, loader.config.window_rope)
        self.first_borrower = self.config.stored_layers - self.config.get("num_kv_shared_layers", 0)
        self.lenders: dict[bool, Attention] = {}  # by whether they slide, the last with a cache of its own
        self.per_layer_width = self.config.get("hidden_size_per_layer_input", 0)

    def decoder(self) -> Decoder:
        root, head_name = self.roots()
        embedding, head = token_tables(self.loader, f"{root}.embed_tokens", head_name, scale=self.hidden**0.5)
        return Decoder(
            embedding,
            self.blocks(root),
            self.norm(f"{root}.norm"),
            head,
            logit_soft_cap=self.config.number("final_logit_softcapping", 0.0),
            per_layer_embedding=PerLayerEmbedding(self.loader, root) if self.per_layer_width else None,
        )

    def block(self, name: str, index: int) -> Block:
        is_wide = self.config.get("use_double_wide_mlp") and index >= self.first_borrower
        return ScaledBlock(
            self.norm(f"{name}.input_layernorm"),
            self.attention(f"{name}.self_attn", index),
            self.norm(f"{name}.pre_feedforward_layernorm"),
            self.gated_mlp(f"{name}.mlp", self.config.count("intermediate_size") * (2 if is_wide else 1)),
            after_attention=self.norm(f"{name}.post_attention_layernorm"),
            after_mlp=self.norm(f"{name}.post_feedforward_layernorm"),
            scale=LayerScale(self.loader, f"{name}.layer_scalar"),
            side=self.side_experts(name) if self.config.get("enable_moe_block") else None,
            per_layer=PerLayerGate(self.loader, name, index, self.activation()) if self.per_layer_width else None,
        )

    def attention(self, name: str, index: int) -> Attention:
        config, (size, kv_heads) = self.config, self.head_shape(index)
        bias, slides, width = config.get("attention_bias", False), self.slides(index), config.num_heads * size
        query = Projection(f"{name}.q_proj", width, self.hidden, bias)
        key = Projection(f"{name}.k_proj", kv_heads * size, self.hidden, bias)
        value = key if config.get("attention_k_eq_v") and not slides else replace(key, name=f"{name}.v_proj")
        if index >= self.first_borrower and slides not in self.lenders:
            raise FatalError("config.json: num_kv_shared_layers leaves a layer with no earlier one of its type")
        lender = self.lenders[slides] if index >= self.first_borrower else None
        key_norm = f"{name}.q_norm" if lender else f"{name}.k_norm"  # a borrower has no keys, and none is stored
        heads = Heads(
            scale=1.0,
            norms=head_and_value_norms(self.loader, f"{name}.q_norm", key_norm, config.number("rms_norm_eps"), size),
            rotary=self.window_rotary if slides else self.rotary,
            window=config.count("sliding_window") if slides else 0,
            lender=lender,
        )
        layer = Attention(self.loader, query, key, value, Projection(f"{name}.o_proj", self.hidden, width, bias), heads)
        self.lenders[slides] = lender or layer
        return layer

    def slides(self, index: int) -> bool:
        return index + 1 < self.config.stored_layers and self.config.window(index, slides=(index + 1) % 6 > 0) > 0

    def head_shape(self, index: int) -> tuple[int, int]:
        """A block's head size and KV heads. Older configs give them once for all global blocks."""
        config, own = self.config, {}
        if (by_layer := config.get("per_layer_config")) is not None:
            own = {int(layer): changes for layer, changes in by_layer.items()}.get(index, {})
            if others := sorted(own.keys() - {"head_dim", "num_key_value_heads"}):
                raise FatalError(f"config.json: per_layer_config may change only the heads, not {', '.join(others)}")
        elif not self.slides(index):
            kv_heads = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
            own = {"head_dim": config.count("global_head_dim"), "num_key_value_heads": kv_heads}
        return own.get("head_dim") or config.head_size, own.get("num_key_value_heads") or config.num_kv_heads

    def rotated_head_size(self) -> int:
        return self.head_shape(self.config.stored_layers - 1)[0]

    def side_experts(self, name: str) -> SideExperts:
        config, loader, count = self.config, self.loader, self.config.count("num_experts")
        scales = loader.vector(f"{name}.router.per_expert_scale", count)
        experts = Experts(
            loader,
            Projection(f"{name}.router.proj", count, self.hidden),
            ExpertRouting(config.count("top_k_experts"), normalize=True, scales=scales),
            read_experts(loader, f"{name}.experts", count, config.count("moe_intermediate_size")),
            self.activation(),
        )
        weight = loader.vector(f"{name}.router.scale", self.hidden) * self.hidden**-0.5
        router_norm = rms_norm_by(loader, weight, config.number("rms_norm_eps"))
        parts = ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2", "post_feedforward_layernorm_1")
        return SideExperts(experts, router_norm, *(self.norm(f"{name}.{part}") for part in parts))

    def activation(self) -> str:
        return str(self.config.get("hidden_activation"))


def build(loader: WeightLoader) -> Decoder:
    return Gemma4(loader).decoder()
