"""Reading LoRA adapters. `layers/lora.py` applies them."""
