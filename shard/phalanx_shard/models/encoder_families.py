"""The registry of families that have an encoder, by model type. It imports no torch."""

from typing import Any

from phalanx_shard.models import Family, shape

_BERT = shape(30522, 768, 3072, 12, 12, 512) | {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2}
_ROBERTA = _BERT | {"vocab_size": 50265, "pad_token_id": 1}
_DISTILBERT = _BERT | {"num_hidden_layers": 6, "type_vocab_size": None}
_MPNET = _ROBERTA | {"vocab_size": 30527, "type_vocab_size": None, "relative_attention_num_buckets": 32}
_MODERNBERT = shape(50368, 768, 1152, 22, 12, 8192) | {"hidden_activation": "gelu", "classifier_activation": "gelu"}
_MODERNBERT |= {"norm_eps": 1e-5, "local_attention": 128, "global_attn_every_n_layers": 3, "rope_theta": 1.6e5}
# T5's positions are relative, so its limit is only what is served.
_T5 = shape(32128, 512, 2048, 6, 8, 4096) | {"head_dim": 64, "feed_forward_proj": "relu", "layer_norm_epsilon": 1e-6}
_T5 |= {"relative_attention_num_buckets": 32, "relative_attention_max_distance": 128, "tie_word_embeddings": True}
_MT5 = _T5 | shape(250112, 512, 1024, 8, 6, 4096) | {"feed_forward_proj": "gated-gelu", "scale_decoder_outputs": False}
_BART = shape(50265, 1024, 4096, 12, 16, 1024) | {"activation_function": "gelu", "tie_word_embeddings": True}
_BART |= {"decoder_layers": 12, "decoder_ffn_dim": 4096, "decoder_attention_heads": 16, "decoder_start_token_id": 2}

_DISTILBERT_NAMES = {"dim": "hidden_size", "hidden_dim": "intermediate_size", "activation": "hidden_act"}
_DISTILBERT_NAMES |= {"n_layers": "num_hidden_layers", "n_heads": "num_attention_heads"}
_MODERNBERT_NAMES = {"global_rope_theta": "rope_theta", "local_rope_theta": "rope_local_base_freq"}
_T5_NAMES = {"d_model": "hidden_size", "d_ff": "intermediate_size", "d_kv": "head_dim"}
_T5_NAMES |= {"num_layers": "num_hidden_layers", "num_heads": "num_attention_heads"}
_BART_NAMES = {"d_model": "hidden_size", "encoder_ffn_dim": "intermediate_size"}
_BART_NAMES |= {"encoder_layers": "num_hidden_layers", "encoder_attention_heads": "num_attention_heads"}

_PLAIN: dict[str, Any] = {"position_embedding_type": ("absolute",), "is_decoder": (False,)}

ENCODERS = {
    family.model_type: family
    for family in (
        Family("bert", "bert", _BERT, choices=_PLAIN),
        Family("roberta", "roberta", _ROBERTA, choices=_PLAIN),
        Family("roberta", "xlm-roberta", _ROBERTA, choices=_PLAIN),
        Family("roberta", "camembert", _ROBERTA, choices=_PLAIN),
        Family("distilbert", "distilbert", _DISTILBERT, _DISTILBERT_NAMES),
        Family("mpnet", "mpnet", _MPNET, choices={"pad_token_id": (1,), "relative_attention_num_buckets": (32,)}),
        Family("modernbert", "modernbert", _MODERNBERT, _MODERNBERT_NAMES, {"rope_scaling": ()}),
    )
}
# T5's encoder alone is also a source of embeddings.
ENCODER_DECODERS = {
    "t5": Family("t5", "t5", _T5, _T5_NAMES),
    "mt5": Family("t5", "mt5", _MT5, _T5_NAMES),
    "bart": Family("bart", "bart", _BART, _BART_NAMES),
}
POSITIONS_AFTER_PADDING = ("roberta", "mpnet")  # by module: their first position is the one after pad_token_id
