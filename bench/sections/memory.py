"""Peak memory with ten times the rows of `answers` in one request."""

import time
from collections.abc import Iterator
from dataclasses import replace

from ..contenders.served import predict_body
from ..memory import peak_rss
from ..plan import Inputs, Record
from ..servers import lasttoken_server


def measure(inputs: Inputs) -> Iterator[Record]:
    answers = inputs.workloads["answers"]
    texts = [row.question for row in inputs.questions[: 10 * len(answers.texts)]]
    with lasttoken_server("--model", inputs.plan.model) as server:
        started = time.perf_counter()
        reply = server.post("/predict", predict_body(replace(answers, texts=texts)))
        rate = sum(reply["n_tokens"]) / (time.perf_counter() - started)
        yield {"kind": "memory", "rows": len(texts), "tokens_per_second": rate, "peak_rss": peak_rss(server.pid)}
