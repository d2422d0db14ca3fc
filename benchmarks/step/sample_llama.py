"""Decodes with llama.cpp: each turn gives the tokens per second at each number of rows.

As in llama-batched-bench, the prompt is computed once and its cache is copied to every row. Every pass computes the
logits, but no token is drawn from them: the rows are fed random tokens. If the job has `probe`, its one turn times the
settings instead.
"""

import random
import time
from collections.abc import Callable
from itertools import count, product

import llama_cpp as llama
from turn_taking import Turns
from workloads import SAMPLING_PROMPT_TOKENS, TOKEN_IDS, random_prompt

SETTINGS = [{"flash_attention": flash, "unified_cache": one} for flash, one in product((True, False), repeat=2)]


class Decoder:
    """A llama.cpp context for a fixed number of rows. It keeps llama.cpp's default cache, which is in float16."""

    def __init__(self, model, job: dict, rows: int, flash_attention: bool, unified_cache: bool):
        length = SAMPLING_PROMPT_TOKENS + job["new_tokens"]
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = rows * length, rows
        settings.n_threads = settings.n_threads_batch = job["threads"]
        settings.flash_attn_type, settings.kv_unified = int(flash_attention), unified_cache
        self.rows = rows
        self.context = llama.llama_init_from_model(model, settings)
        if not self.context:
            raise RuntimeError("llama.cpp could not make a context")
        self.batch = llama.llama_batch_init(max(rows, SAMPLING_PROMPT_TOKENS), 0, 1)
        self.tokens_per_second(random_prompt(-rows)[:2], 2)

    def close(self) -> None:
        llama.llama_batch_free(self.batch)
        llama.llama_free(self.context)

    def tokens_per_second(self, prompt: list[int], new_tokens: int, clock: Callable = time.perf_counter) -> float:
        memory = llama.llama_get_memory(self.context)
        llama.llama_memory_clear(memory, False)
        started = clock()
        self._decode([(token, position, 0, position == len(prompt) - 1) for position, token in enumerate(prompt)])
        for row in range(1, self.rows):
            llama.llama_memory_seq_cp(memory, 0, row, -1, -1)
        for position in range(len(prompt), len(prompt) + new_tokens - 1):  # the prompt's pass gave the first token
            self._decode([(random.choice(TOKEN_IDS), position, row, True) for row in range(self.rows)])
        return self.rows * new_tokens / (clock() - started)

    def _decode(self, tokens: list[tuple[int, int, int, bool]]) -> None:
        """Run one pass. Each item has a token, its position, its row, and whether its logits are wanted."""
        batch = self.batch
        batch.n_tokens = len(tokens)
        for i, (token, position, row, logits) in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, logits
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, row
        if status := llama.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama.llama_synchronize(self.context)


def probe(model, job: dict) -> dict[int, list[dict]]:
    """Rank the settings by tokens per processor second. Only the best two go on to the next number of rows."""
    ranked, candidates = {}, SETTINGS
    for rows in sorted(job["rows"]):
        tried = []
        for settings in candidates:
            decoder = Decoder(model, job, rows, **settings)
            rate = decoder.tokens_per_second(random_prompt(0), job["new_tokens"], time.process_time)
            tried.append({"settings": settings, "rate": rate})
            decoder.close()
        ranked[rows] = sorted(tried, key=lambda each: -each["rate"])
        candidates = [each["settings"] for each in ranked[rows][:2]]
    return ranked


def main() -> None:
    with Turns(version=llama.__version__) as turns:
        job, seeds = turns.job, count()
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(job["gguf"].encode(), llama.llama_model_default_params())
        if job.get("probe"):
            turns.report(ranked=probe(model, job))
            return
        decoders = [Decoder(model, job, rows, **job["settings"][str(rows)]) for rows in job["rows"]]
        while True:
            turns.report(
                rates={
                    each.rows: each.tokens_per_second(random_prompt(next(seeds)), job["new_tokens"])
                    for each in decoders
                }
            )


if __name__ == "__main__":
    main()
