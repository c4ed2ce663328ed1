"""Chooses a model's GGUF files, and spells their header out as the small files of an ordinary checkpoint."""
