"""DistilBERT: BERT under other names, with no token types."""

from phalanx_shard.layers.encoder import Encoder
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.bert import Bert


class DistilBert(Bert):
    wrapper = "distilbert."
    layers = "transformer.layer"
    attention_names = ("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin")
    mlp_names = ("ffn.lin1", "ffn.lin2")
    norm_names = ("sa_layer_norm", "output_layer_norm")

    def sequence_head(self) -> tuple[str, str, str]:
        return "pre_classifier", "relu", "classifier"


def build(loader: WeightLoader) -> Encoder:
    return DistilBert(loader).encoder()
