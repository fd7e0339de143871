"""Small tokenizers of each family, trained on the spot, and text to try them on."""

import random

import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

DELIMITER = "<|end_of_text|>"
WORDS = ["the", "cat", "sat", "on", "a", "mat", "The", "dog's", "isn't", "HERE", "they'll", "7", "42", "12345"]
WORDS += ["café", "naïve", "東京", "привет", "🙂"]
SIGNS = [" "] * 12 + [
    "  ",
    "\n",
    "\n\n",
    " \n ",
    "\t",
    ", ",
    ".",
    ".\n",
    "--",
    "/",
    "'",
    "\u00a0 ",
    "\u3000 ",
    "\u0301",
]


def prose(seed, words, more=()):
    chance = random.Random(seed)
    return "".join(chance.choice([*WORDS, *more]) + chance.choice(SIGNS) for _ in range(words)).strip()


def small_tokenizer(family="bytes", pattern=None, **markers):
    """`bytes` is GPT-2's kind, or Llama 3's with a pattern; `spaces` is Llama 2's; `unigram` is T5's."""
    text, options = [prose(0, 3000), "-" * 200, "0" * 200], {"special_tokens": ["<s>", "</s>"], "show_progress": False}
    backend = Tokenizer(models.Unigram() if family == "unigram" else models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    if family == "bytes":
        backend.normalizer = normalizers.NFC()
        # Trained with no pattern, so that there are merges across every place where a wrong cut could fall.
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=family == "unigram")
    if family == "unigram":
        options["special_tokens"].append("<unk>")
        trainer = trainers.UnigramTrainer(vocab_size=150, unk_token="<unk>", **options)
    backend.train_from_iterator(text, trainer)
    if family == "bytes":
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern))
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **{"bos_token": "<s>", "eos_token": "</s>"} | markers)


def wrapped(tokenizer, document):
    """What the stock tokenizer makes of one whole document."""
    ids = tokenizer.encode(document.strip(), add_special_tokens=False, split_special_tokens=True, verbose=False)
    return [*([tokenizer.bos_token_id] if tokenizer.bos_token else []), *ids, tokenizer.eos_token_id]


def load_shards(prefix):
    """`input_ids` and `labels` of all shards, as lists of rows."""
    count = len(list(prefix.parent.glob(f"{prefix.name}_*.pt")))
    shards = [torch.load(f"{prefix}_{index}.pt", weights_only=True) for index in range(count)]
    return [torch.cat([shard[key] for shard in shards]).tolist() for key in ("input_ids", "labels")]


def contents(folder):
    """Each file's bytes, but for manifests, which say where the run stood."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.endswith("manifest.json")}
