"""`Decoder`: generating tokens from a language model. It needs NumPy alone, as the runtime does."""
