"""Real vLLM servers, and runs whose samples and weights are kept. As a script it makes such runs, also as a rank."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil
import runs
import torch

import covey

QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
SMALL = {"enforce_eager": True, "kv_cache_memory_bytes": 2**26, "max_num_batched_tokens": 512, "max_model_len": 512}
PATIENCE = 900
# Longer than a block of vLLM's prefix cache, so that a cache that outlived its weights would show.
ROWS = [row | {"prompt": "so what do you think is " * 6 + row["prompt"]} for row in runs.ROWS]


class RealServer:
    def __init__(self, model, log):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self._log = f"http://127.0.0.1:{port}", log
        self._command = [
            *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host=127.0.0.1", f"--port={port}"),
            *("--logprobs-mode=processed_logprobs", "--generation-config=vllm"),
            *(() if torch.cuda.is_available() else ("--enable-lora", "--max-lora-rank=8")),
            *("--dtype=float32", "--gpu-memory-utilization=0.1", "--enforce-eager"),
            *(f"--{name}={value}" for name, value in SMALL.items() if value is not True),
        ]
        self.start()

    def start(self):
        variables = QUIET | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        with self._log.open("a") as log:
            self._process = subprocess.Popen(self._command, env=os.environ | variables, stdout=log, stderr=log)

    def wait(self):
        deadline = time.monotonic() + PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                httpx.get(f"{self.url}/health", trust_env=False).raise_for_status()
                return self
            time.sleep(1)
        raise RuntimeError(f"vLLM did not start:\n{self._log.read_text()[-3000:]}")

    def kill(self):
        if self._process.poll() is None:
            for process in [self._process, *psutil.Process(self._process.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.wait()


class Chatty(covey.Environment):
    max_turns = 3

    def step(self, reply):
        return covey.Step("go on", reward=runs.digits([reply])[0])


def recorded_run(config, out, chatty=False, **arguments):
    """Leaves `record.pt` in the run: the turns that were learnt from, and the trained weights before each step."""
    from covey.learner.learner import Learner

    record, learn = {"turns": [], "weights": {}}, Learner.start_step

    def recording(learner, groups, step):
        record["weights"][step - 1] = {name: weight.cpu().clone() for name, weight in learner.policy.whole_weights()}
        for turn in (turn for group in groups for episode in group.episodes for turn in episode.turns):
            record["turns"].append((step, turn.token_versions, turn.prompt_ids, turn.response_ids, turn.logprobs))
        return learn(learner, groups, step)

    if chatty:
        arguments["environment"] = Chatty
    else:
        config = config | {"rewards": [{"name": f"{runs.__file__}:digits", "in_process": True}]}
    with patch.object(Learner, "start_step", recording):
        covey.train(config, data=ROWS, test=ROWS[:2], out=out, **arguments)
    if os.environ.get("RANK", "0") == "0":
        torch.save(record, Path(out, "record.pt"))


if __name__ == "__main__":
    os.environ.update(QUIET)
    for job in json.loads(sys.argv[1]):
        recorded_run(**job)
