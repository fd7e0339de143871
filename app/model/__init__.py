"""Loading a model, its tokenizer and its templates."""
