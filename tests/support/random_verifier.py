import numpy as np

from lasttoken.verifier.heads import Head
from lasttoken.verifier.verifier import WEIGHTS, Verifier


def write_verifier(folder, reply):
    """A random linear verifier for the state that this `/predict` reply holds."""
    width = len(reply["hidden"][0])
    head = Head(
        mean=np.zeros(width),
        scale=np.ones(width),
        weight=np.random.default_rng(0).normal(size=width) / np.linalg.norm(reply["hidden"][0]),
        hidden_weight=np.zeros((width, 0)),
        hidden_bias=np.zeros(0),
        output_weight=np.zeros(0),
        bias=np.zeros(1),
    )
    about = {name: reply[name] for name in ("layer", "position", "final_norm", "dtype", "fingerprint", "model")}
    folder.mkdir(parents=True)
    (folder / WEIGHTS).write_bytes(Verifier(head, **about).to_bytes())
    return Verifier.load(folder)
