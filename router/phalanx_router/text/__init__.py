"""Between text and token ids: validation, tokenizing, chat templates, detokenizing and stop strings."""
