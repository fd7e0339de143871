"""The reference: stock transformers in float32, one unpadded text at a time."""

from functools import cache

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOLERANCE = 1e-3


def difference(found, expected):
    found, expected = np.asarray(found, dtype=np.float32), np.asarray(expected, dtype=np.float32)
    assert found.shape == expected.shape
    return np.abs(found - expected).max()


def rounded_to_int8(weight):
    """What `quantize` is documented to make of a matrix."""
    groups = weight.unflatten(-1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).bfloat16().float()
    return ((groups / scales).nan_to_num().round().clamp(-127, 127) * scales).flatten(-2)


class Stock:
    def __init__(self, name, dtype=torch.float32):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager")
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    @staticmethod
    @cache
    def of(name):
        return Stock(str(name))

    def chat_ids(self, question):
        messages = [{"role": "user", "content": question}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    @torch.no_grad()
    def states(self, ids):
        """One [tokens, width] tensor for each entry of `hidden_states`."""
        output = self.model(torch.tensor([ids]), output_hidden_states=True, use_cache=False, logits_to_keep=1)
        return [state[0].float() for state in output.hidden_states]

    @torch.no_grad()
    def logits(self, ids):
        return self.model(torch.tensor([ids]), use_cache=False).logits[0]

    def logprobs(self, ids):
        """Of each token from the second on."""
        return self.logits(ids)[:-1].log_softmax(-1).gather(1, torch.tensor(ids[1:])[:, None])[:, 0].tolist()

    def greedy(self, ids, count, **options):
        """The new token ids, an end token included."""
        ids = torch.tensor([ids])
        options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "pad_token_id": 0}
        return self.model.generate(ids, do_sample=False, **options)[0, ids.shape[1] :].tolist()
