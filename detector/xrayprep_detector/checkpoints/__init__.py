"""The stored model: its weights and its card."""
