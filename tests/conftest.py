import os
import tempfile

import pytest
import torch

from tests.support.servers import serve

_KEPT = ("LASTTOKEN_TEST", "LASTTOKEN_AMX")
for name in [name for name in os.environ if name.startswith("LASTTOKEN_") and not name.startswith(_KEPT)]:
    del os.environ[name]
_NOTES = tempfile.TemporaryDirectory()  # of passed parity checks, which must not come from another run
os.environ["HF_ASSETS_CACHE"] = _NOTES.name
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported, which transformers may do


@pytest.fixture(scope="session")
def smol():
    from lasttoken.core.settings import DEFAULT_MODEL, Settings
    from lasttoken.service import Service

    service = Service(Settings(model=DEFAULT_MODEL, dtype="float32"))
    yield service
    service.close()


@pytest.fixture(scope="session")
def smol_server():
    with serve("--dtype", "float32") as server:
        yield server.url


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a random Llama with SmolLM2's tokenizer and template."""
    from transformers import AutoTokenizer

    from tests.support.models import SMOL, save_tiny

    shape = {"vocab_size": 49152, "num_hidden_layers": 2, "max_position_embeddings": 2048, "tie_word_embeddings": True}
    ends = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    folder = tmp_path_factory.mktemp("tiny_llama")
    save_tiny(folder, "llama", AutoTokenizer.from_pretrained(SMOL), **shape, **ends)
    return folder
