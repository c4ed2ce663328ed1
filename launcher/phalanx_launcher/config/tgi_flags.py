"""Flags of TGI's launcher that are not settings here."""

from phalanx_launcher.config.foreign_flags import no_effect, refused

_NO_TUNNEL = "there is no built-in tunnel"
_ROPE = "set rope_scaling in the model's config.json instead"
_NO_RENDEZVOUS = "shards meet over their Unix sockets"

FLAGS = {
    "rope_scaling": refused(_ROPE),
    "rope_factor": refused(_ROPE),
    "weights_cache_override": refused("give the directory to --model-id instead"),
    "ngrok": refused(_NO_TUNNEL, "switch"),
    "ngrok_authtoken": no_effect(_NO_TUNNEL),
    "ngrok_edge": no_effect(_NO_TUNNEL),
    "waiting_served_ratio": no_effect("waiting requests join any step that has room"),
    "enable_prefill_logprobs": no_effect("prompt logprobs are always available", "switch"),
    "master_addr": no_effect(_NO_RENDEZVOUS),
    "master_port": no_effect(_NO_RENDEZVOUS),
    "usage_stats": no_effect("no usage statistics are ever sent"),
    "env": no_effect("see phalanx --version and /info", "switch", "-e"),
}
# By flag. Containers preset ENV to other things.
VARIABLES = {name: name.upper() for name in FLAGS if name != "env"}
