"""Images in a chat: fetching, checking, their tokens in the prompt, and having a replica encode them."""
