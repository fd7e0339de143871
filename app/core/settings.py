"""What an operator can set. Each field is also a `LASTTOKEN_*` variable and a flag of `lasttoken serve`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENDPOINT_MOUNT = Path("/repository")


def holds_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))


def _default_model() -> str:
    return str(ENDPOINT_MOUNT) if holds_model(ENDPOINT_MOUNT) else DEFAULT_MODEL


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="LASTTOKEN_", env_ignore_empty=True)

    model: str = Field(
        default_factory=_default_model,
        description=f"Hub id or folder. Default: {ENDPOINT_MOUNT} if it holds a model, else {DEFAULT_MODEL}.",
    )
    revision: str | None = Field(None, description="Hub branch, tag or commit.")
    adapter: str | None = Field(None, description="A PEFT LoRA folder or Hub id, merged into the model at load.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="auto is that of its verifiers; else the checkpoint's on a GPU, and a CPU's fastest."
    )
    quantize: Literal["int8"] | None = Field(
        None, description="Round the weights to 8 bits, on an x86 CPU: faster, and another model to every verifier."
    )
    device: str = Field(
        "auto",
        description="auto takes one GPU if the model fits, else all, or else the CPU; or cpu, cuda:1.",
    )
    cpu_offload: bool = Field(False, description="Keep on the CPU the layers that do not fit on the GPUs.")
    runner: Literal["auto", "packed", "stock"] = Field("auto", description="Override the choice of runner.")
    kernels: Literal["auto", "cpu", "triton", "torch"] = Field("auto", description="Override the choice of kernels.")
    cuda_graphs: bool = Field(True, description="On one GPU, replay decoding steps as CUDA graphs.")
    speculate: bool = Field(True, description="On a CPU, check guesses from a row's earlier text in the same step.")
    threads: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="CPU threads for the model and for a job. Default: the cores, or the CPU quota.",
    )
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")
    kv_cache_mb: int | None = Field(
        None, ge=1, description="KV store size in MiB. Default: from the model's size and free memory."
    )
    max_batch_tokens: int | None = Field(
        None, ge=1, description="Tokens per step, which is also the prefill chunk. Default: 512 on a CPU, else 4096."
    )
    max_batch_rows: int = Field(128, ge=1, description="Sequences that run at once.")

    vllm_url: str | None = Field(
        None, pattern=r"^https?://[^\s/?#]+[^\s?#]*$", description="Run the model in this `lasttoken-vllm serve`."
    )
    vllm_api_key: SecretStr | None = Field(None, description="That server's --api-key.")
    vllm_wait_seconds: float = Field(3600, ge=0, le=10**7, description="How long the start, and a job, wait for it.")

    host: str = Field("127.0.0.1", description="Address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on.")
    api_key: SecretStr | None = Field(None, description="Bearer key for the inference routes.")
    admin_key: SecretStr | None = Field(None, description="Bearer key for /admin. Default: one kept in data_dir.")
    allow_no_key: bool = Field(
        False, description="Listen beyond loopback with no API key, behind a gateway that checks callers."
    )
    allowed_hosts: Annotated[list[str], NoDecode] = Field(
        [], description="Host names and web origins besides loopback that a server with no key answers to."
    )
    drain_seconds: float = Field(30, ge=0, description="How long accepted requests may take after SIGTERM.")
    data_dir: Path = Field(Path("lasttoken-data"), description="Where jobs, stores and verifiers live.")
    allowed_dirs: list[Path] = Field([], description="More folders that admin requests may name.")

    upstream: Annotated[list[str], NoDecode] = Field(
        [], description="NAME=MODEL@URL: a model behind an OpenAI-compatible base URL. Repeatable."
    )
    upstream_timeout_seconds: float = Field(
        120, gt=0, allow_inf_nan=False, description="For one call to an upstream, with its retries."
    )
    upstream_concurrency: int = Field(8, ge=1, description="Calls in flight to each upstream.")
    entailment_model: str = Field(
        "facebook/bart-large-mnli", description="Hub id or folder of the model that grades and pools by meaning."
    )

    record: bool = Field(False, description="Keep each decision in data_dir, with its question, for review.")
    record_plain: bool = Field(False, description="Keep plain generate requests too. It implies record.")
    record_mb: int = Field(1024, ge=1, description="Past this size in MiB, the oldest recordings go.")
    record_days: float = Field(30, gt=0, allow_inf_nan=False, description="Older recordings go.")

    replicas: int | None = Field(None, ge=1, le=4096, description="Serve this many copies of the model on Ray.")
    ray_address: str | None = Field(None, description="HOST:PORT of a Ray cluster to join, or auto.")
    gpus_per_replica: int | None = Field(None, ge=0, description="Default: the most that leaves room for all.")

    max_body_bytes: int = Field(64 * 2**20, ge=1, description="Largest request body.")
    max_open_body_bytes: int = Field(
        192 * 2**20, ge=1, description="All open requests' bodies, as they are once parsed, until their reply is read."
    )
    body_timeout_seconds: float = Field(
        30, gt=0, allow_inf_nan=False, description="How long a body, an upload or the reading of a reply may stall."
    )
    max_nesting: int = Field(32, ge=1, description="Deepest JSON nesting.")
    max_inputs: int = Field(8192, ge=1, description="Inputs per request.")
    max_n: int = Field(256, ge=1, description="Answers per input.")
    max_rows: int = Field(16384, ge=1, description="Inputs times n, per request.")
    max_stop_strings: int = Field(64, ge=1, description="Stop strings per request.")
    max_stop_length: int = Field(1024, ge=1, description="Characters per stop string.")
    max_reply_values: int = Field(2**25, ge=1, description="Rows times layers times width, per reply.")
    max_open_reply_bytes: int = Field(
        320 * 2**20, ge=1, description="What all requests hold together, until their replies have been read."
    )
    max_queue: int = Field(1024, ge=1, description="Requests accepted and not yet finished.")

    @field_validator("upstream", "allowed_hosts", mode="before")
    @classmethod
    def _a_variable_is_json_or_one_entry(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return json.loads(value) if re.match(r'\s*\[\s*["\]]', value) else [value]

    @property
    def awaits_model(self) -> bool:
        """Whether `model` is only the default, until vLLM has said which it serves."""
        return bool(self.vllm_url) and "model" not in self.model_fields_set

    def limits(self) -> dict[str, int]:
        return {name: value for name, value in self if name.startswith("max_") and value is not None}
