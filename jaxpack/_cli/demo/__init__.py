"""The demo: pack real text, and train a small model on it padded and packed."""
