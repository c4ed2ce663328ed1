"""Embeddings, reranking and classification: the tasks that pool hidden states instead of sampling tokens."""
