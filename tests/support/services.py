"""Services on tiny models, and checks of their replies against stock transformers."""

from contextlib import closing
from itertools import pairwise

from lasttoken.core.settings import Settings
from lasttoken.service import Service
from tests.support.stock import TOLERANCE, difference


def service_on(model, **settings):
    return closing(Service(Settings(**{"model": str(model), "dtype": "float32", "device": "cpu"} | settings)))


def ask(service, inputs, **parameters):
    return service.predict({"inputs": inputs, "parameters": {"return_token_ids": True} | parameters})


def assert_exact_states(reply, stock, tolerance=TOLERANCE):
    for state, prompt, answer in zip(reply["hidden"], reply["prompt_token_ids"], reply["token_ids"], strict=True):
        assert difference(state, stock.states(prompt + answer)[-1][-1]) <= tolerance


def assert_greedy(reply, stock):
    """Each token is the one that a stock forward over everything before it ranks first."""
    for prompt, answer in zip(reply["prompt_token_ids"], reply["token_ids"], strict=True):
        assert answer == stock.logits(prompt + answer)[len(prompt) - 1 : -1].argmax(-1).tolist()


def script(*tokens):
    """An `edit` for `save_tiny`: after each of these tokens the model says the next, whatever came before."""

    def edit(model):
        for layer in model.model.layers:
            for linear in (layer.self_attn.o_proj, layer.mlp.down_proj):
                linear.weight.mul_(0.01)
                linear.bias.zero_()
        model.lm_head.weight.zero_()
        for token, following in pairwise(tokens):
            model.lm_head.weight[following] += model.model.embed_tokens.weight[token] * 10

    return edit
