"""Chats: from a conversation to a prompt, and from the model's tokens to text, reasoning and tool calls."""
