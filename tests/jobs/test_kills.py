"""kill -9 at seeded moments, first of the worker and then of the server, during each kind of job."""

import json
import random
from contextlib import ExitStack

import numpy as np

from lasttoken.pipelines.kinds import tokenize
from lasttoken.store.states import StateStore
from tests.support.admin import AdminClient, is_gone, wait_for
from tests.support.corpora import DELIMITER, contents, small_tokenizer
from tests.support.servers import serve

DOCUMENTS, QUESTIONS, CHUNK_SIZE = 60_000, 400, 500


def test_killed_jobs_end_as_undisturbed_ones(tmp_path, tiny_llama):
    chance = random.Random(4)
    small_tokenizer().save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "corpus.txt").write_text(DELIMITER.join(f"cat {number}" for number in range(DOCUMENTS)))
    rows = [{"question": f"What is {number} + 1?", "answers": [str(number + 1)]} for number in range(QUESTIONS)]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenizing = {"input_file": str(tmp_path / "corpus.txt"), "model_id": str(tmp_path / "tokenizer")}
    tokenizing |= {"max_length": 12, "overlap_size": 2, "chunk_size": CHUNK_SIZE}
    collecting = {"input_file": "questions.jsonl", "n": 2, "max_new_tokens": 4, "concurrency": 2, "chat": False}
    collecting |= {"trial": False, "layers": []}
    flags = ["--model", tiny_llama, "--dtype", "float32", "--kernels", "torch", "--data-dir", tmp_path]

    with ExitStack() as cleanup:

        def start():
            server = cleanup.enter_context(serve(*flags))
            return cleanup.enter_context(AdminClient(server))

        def disturb(admin, job_id, has_done):
            """Returns the restarted server's client, once the job has succeeded."""
            for victim, share in [("worker", chance.uniform(0.25, 0.35)), ("server", chance.uniform(0.5, 0.6))]:
                job = admin.wait_until(job_id, lambda job, share=share: has_done(job, share))
                assert job["state"] == "running", job
                (worker,) = admin.workers()
                (worker if victim == "worker" else admin.server.process).kill()
                wait_for(lambda worker=worker: is_gone(worker), seconds=30)
            admin = start()
            job = admin.ended(job_id)
            assert job["state"] == "succeeded", job
            assert job["progress"]["rate"] > 0
            assert admin.get(f"/jobs/{job_id}/logs").text.count("Resuming") == 2
            return admin

        def has_shard(job, share):
            return (tmp_path / "killed" / f"data_{int(share * DOCUMENTS / CHUNK_SIZE)}.pt").exists()

        def has_rows(job, share):
            return job["progress"]["rate"] and job["progress"]["done"] >= share * job["progress"]["total"]

        admin = start()
        admin = disturb(admin, admin.submit("tokenize", **tokenizing, output_prefix="killed/data"), has_shard)
        admin = disturb(admin, admin.submit("collect", **collecting, output="killed-store"), has_rows)
        assert admin.ended(admin.submit("collect", **collecting, output="store"))["state"] == "succeeded"

    tokenize(**tokenizing, output_prefix=tmp_path / "undisturbed" / "data")
    assert contents(tmp_path / "killed") == contents(tmp_path / "undisturbed")
    killed, undisturbed = StateStore(tmp_path / "killed-store"), StateStore(tmp_path / "store")
    assert len(killed) == 2 * QUESTIONS
    assert [(row.id, row.text, row.label) for row in killed] == [(row.id, row.text, row.label) for row in undisturbed]
    assert np.abs(killed.hidden - undisturbed.hidden).max() < 1e-3
