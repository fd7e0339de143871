import random

import pytest
from tokenizers import Tokenizer, decoders, models

from lasttoken.model.detokenizer import Detokenizer
from tests.support.models import byte_tokenizer


@pytest.mark.parametrize("seed", range(60))
def test_released_text_is_never_taken_back_and_ends_as_the_plain_decode(seed):
    draw, tokenizer = random.Random(seed), byte_tokenizer()
    tokens = tokenizer("".join(draw.choices("ab é日🙂", k=25)), add_special_tokens=False).input_ids
    tokens = tokens[: draw.randint(1, len(tokens))]
    del tokens[draw.randrange(2 * len(tokens)) :: 100]  # now and then, a broken character
    stops = ["".join(draw.choices("ab日🙂", k=draw.randint(2, 3))) for _ in range(draw.randint(0, 2))]
    answer, shown, count = Detokenizer(tokenizer.decode, [0], stops), [], 0
    for token in tokens:
        count += 1
        stopped = answer.push(token)
        shown.append(answer.text[: answer.released])
        if stopped:
            break
    answer.close()

    plain = tokenizer.decode(tokens[:count])
    assert answer.text == plain[: min((plain.index(stop) for stop in stops if stop in plain), default=None)]
    assert not any(stop in tokenizer.decode(tokens[: count - 1]) for stop in stops)
    assert all(answer.text.startswith(text) for text in shown)


def test_endless_broken_characters_are_not_decoded_again_for_each_token():
    tokenizer, longest = byte_tokenizer(), 0

    def decode(ids):
        nonlocal longest
        longest = max(longest, len(ids))
        return tokenizer.decode(ids)

    emoji = tokenizer("🙂", add_special_tokens=False).input_ids
    for count in range(90, 130):
        tokens = emoji[:1] * count + emoji + emoji[:2] * 40 + emoji
        answer = Detokenizer(decode, [0])
        assert "".join(answer.spell(token, last=False) for token in tokens) == tokenizer.decode(tokens)
    assert longest < 80


def test_a_sentencepiece_continuation_keeps_its_space_and_its_bytes():
    pieces = ["▁The", "▁cat", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    answer = Detokenizer(tokenizer.decode, [0, 2, 3])
    for token in (2, 3, 1, 2, 3, 2, 3):
        answer.push(token)
    assert answer.text == "é catéé"
