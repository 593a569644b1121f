"""The fast path: loading a language model, packing its tokens, precision and compilation."""
