"""From a text corpus to training windows of token ids."""
