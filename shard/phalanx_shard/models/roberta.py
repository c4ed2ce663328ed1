"""RoBERTa, XLM-R and CamemBERT: BERT with a classifier of its own."""

from phalanx_shard.layers.encoder import Encoder
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.bert import Bert


class Roberta(Bert):
    wrapper = "roberta."

    def sequence_head(self) -> tuple[str, str, str]:
        return "classifier.dense", "tanh", "classifier.out_proj"


def build(loader: WeightLoader) -> Encoder:
    return Roberta(loader).encoder()
