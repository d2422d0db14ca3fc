"""A mock of a vLLM server, with 0.36's routes and fields. It samples nothing: a log-prob tells which weights it holds.

Only `prompt_logprobs` are real: they are those of the model that it was started with, through plain transformers.
gloo stands in for NCCL, and shared memory for CUDA IPC.
"""

import base64
import json
import pickle
import threading
import zlib
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import tiny
import torch
from chat_server import failure, serving
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

UNTRAINED = -9.0


def mark_of(weights):
    return -sum(weight.double().abs().sum().item() for weight in weights) / 1e4


class GlooCommunicator:
    """It has the interface of vLLM's `uid_init_process_group` and its result. The id holds the path of a file."""

    def __init__(self, unique_id, rank, size, device=None):
        assert len(unique_id) == 128
        store = torch.distributed.FileStore(unique_id.rstrip(b"\0").decode(), size)
        options = torch.distributed.ProcessGroupGloo._Options()
        options._devices = [torch.distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=60)
        self._group = torch.distributed.ProcessGroupGloo(store, rank, size, options)

    def broadcast(self, tensor, src, stream=None):
        self._group.broadcast(tensor, src).wait()

    def destroy(self):
        self._group = None


class Mock:
    """`fault(route, request)` may act, and may answer in the server's place. "drop" closes the connection."""

    def __init__(self, model):
        self.model = {
            "model": str(model),
            "dtype": "torch.float32",
            "logprobs_mode": "processed_logprobs",
            "generation_config": "vllm",
            "override_generation_config": {},
            "hf_overrides": {},
            "skip_tokenizer_init": False,
            "multimodal_config": None,
        }
        self.version, self.context, self.lora = "0.36.0", 128, {"max_lora_rank": 8}
        self.lora |= {"enable_embedding_modules": False, "target_modules": None}
        self.device, self.transfer = "cpu", None
        self.ignored = ()
        """The names of weights that a transfer loses."""
        self.between_tokens = lambda: None
        """Is called after a response's first token. It may wait, to keep the request in flight."""
        self._running = threading.Event()
        self.routes, self.prompts, self.fault = [], [], lambda *_: None
        self.restart()

    def decode(self, tokens):
        return "x" * len(tokens)

    def restart(self):
        self.label, self.full, self.adapter, self.cached = "default", UNTRAINED, None, None
        self.weights, self.updating, self.connected, self.communicator = {}, False, False, None
        self._running.set()

    def fail(self, route, how, times=1, after=0):
        """Let `after` calls of the route pass, and answer the next `times` with `how()`."""
        calls = iter(range(10**9))
        self.fault = lambda asked, _: how() if asked == route and after <= next(calls) < after + times else None

    def __call__(self, request):
        self.routes.append(route := request.path.partition("?")[0])
        if answer := self.fault(route, request):
            return None if answer == "drop" else answer
        answer = getattr(self, "_" + route.rpartition("/")[2])(request.body)
        return answer if isinstance(answer, tuple) else (200, {}, answer or {})

    def _version(self, _):
        return {"version": self.version}

    def _models(self, _):
        return {"data": [{"id": "tiny", "max_model_len": self.context}]}

    def _server_info(self, _):
        settings = {"model_config": self.model, "lora_config": self.lora, "device_config": {"device": self.device}}
        settings["weight_transfer_config"] = self.transfer and {"backend": self.transfer}
        return {"vllm_config": settings, "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True}}

    def _weight_info(self, _):
        return {"weight_version": self.label}

    def _update_weight_version(self, body):
        self.label = body["new_version"]

    def _collective_rpc(self, body):
        folder = Path(body["kwargs"]["weights_path"])
        files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        self._load({name: load_file(folder / file)[name] for name, file in files.items()})

    def _load(self, weights):
        self.weights |= {name: weight.clone() for name, weight in weights.items()}
        self.full = mark_of(self.weights.values())

    def _weight_checker(self, body):
        assert body == {"action": "reset"}
        self._load({name: weight * 0 for name, weight in self.weights.items()})

    def _get_world_size(self, _):
        return {"world_size": 1}

    def _init_weight_transfer_engine(self, body):
        info, self.connected = body["init_info"], True
        assert not info["packed"]
        if self.transfer == "nccl":
            unique_id = base64.b64decode(info["nccl_unique_id_b64"], validate=True)
            self.communicator = GlooCommunicator(unique_id, info["rank_offset"], info["world_size"])

    def _start_weight_update(self, _):
        if self.updating:
            return failure(500, "start_weight_update called while a weight update is already active")
        self.updating = True
        return {"message": "Weight update started"}

    def _update_weights(self, body):
        info = body["update_info"]
        if not (self.updating and self.connected):
            self.updating = False
            return failure(500, "weight transfer is not initialized, or no update was started")
        if self.transfer == "ipc":
            handles = pickle.loads(base64.b64decode(info["ipc_handles_pickled"]))
            tensors = [torch.multiprocessing.reductions.rebuild_tensor(*handle["this GPU"]) for handle in handles]
        else:
            described = zip(info["shapes"], info["dtype_names"], strict=True)
            tensors = [torch.empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in described]
            for tensor in tensors:
                self.communicator.broadcast(tensor, src=0)
        received = zip(info["names"], tensors, strict=True)
        self._load({name: tensor for name, tensor in received if name not in self.ignored})
        return {"message": "Weights updated"}

    def _finish_weight_update(self, _):
        if not self.updating:
            return failure(500, "finish_weight_update called without a matching start_weight_update")
        self.updating = False
        return {"message": "Weight update finished"}

    def _load_lora_adapter(self, body):
        self.adapter = mark_of(load_file(Path(body["lora_path"], "adapter_model.safetensors")).values())

    def _reset_prefix_cache(self, _):
        self.cached = None
        return {"success": True}

    def _pause(self, _):
        self._running.clear()

    def _resume(self, _):
        self._running.set()

    def _draw(self, body):
        """Return the label and the log-prob of the next token."""
        assert self._running.wait(60)
        self.cached = mark = self.cached or self.full + (0 if body["model"] == "tiny" else self.adapter)
        is_probe = body["temperature"] == 0 and body["max_tokens"] == 1
        return self.label, mark * 1e4 if is_probe else mark  # one lost weight changes a real model's probe as much

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.model["model"])

    @cached_property
    def scorer(self):
        return AutoModelForCausalLM.from_pretrained(self.model["model"])

    def _tokenize(self, body):
        tokens = self.tokenizer.encode(body["prompt"], add_special_tokens=body.get("add_special_tokens", True))
        return {"count": len(tokens), "max_model_len": self.context, "tokens": tokens, "token_strs": None}

    def _detokenize(self, body):
        return {"prompt": self.tokenizer.decode(body["tokens"])}

    @torch.no_grad()
    def _scored(self, body):
        """Entry i has token i under its id, whatever the temperature, and the first entry is null."""
        ids = body["prompt"]
        if len(ids) + body["max_tokens"] > self.context:
            return failure(400, f"This model's maximum context length is {self.context} tokens.")
        if max(ids) >= max(len(self.tokenizer), self.scorer.config.vocab_size):
            return failure(400, f"Token id {max(ids)} is out of vocabulary")
        logits = self.scorer(torch.tensor([ids])).logits[0, :-1]
        scores = logits if self.model["logprobs_mode"].endswith("logits") else logits.log_softmax(-1)
        entries = [
            {str(token): {"logprob": max(row[token].item(), -9999.0), "rank": int((row >= row[token]).sum())}}
            for token, row in zip(ids[1:], scores, strict=True)
        ]
        return {"choices": [{"token_ids": [tiny.END], "prompt_logprobs": [None, *entries]}]}

    def _completions(self, body):
        if body.get("prompt_logprobs") is not None:
            return self._scored(body)
        if not self._running.is_set():
            return failure(503, "generation is paused")
        if body["model"] != "tiny" and self.adapter is None:
            return failure(404, "no such model")
        self.prompts.append(tuple(body["prompt"]))
        tokens = [4 + zlib.crc32(str(body["seed"]).encode()) % 30, tiny.END][: body["max_tokens"]]
        stop = next((each for each in body.get("stop", ()) if each in self.decode(tokens[:1])), None)
        tokens = tokens[:1] if stop else tokens
        draws = [self._draw(body)]
        if len(tokens) > 1:
            self.between_tokens()
            draws.append(self._draw(body))
        (first, _), (last, _) = draws[0], draws[-1]
        spans = [(first, 0, len(tokens))] if first == last else [(first, 0, 1), (last, 1, 2)]
        choice = {
            "stop_reason": stop,
            "token_ids": tokens,
            "logprobs": {"token_logprobs": [mark for _, mark in draws]},
            "weight_versions": [{"version": label, "start": start, "end": end} for label, start, end in spans],
        }
        return {"choices": [choice]}


@contextmanager
def mock_server(model):
    with serving(mock := Mock(model)) as state:
        mock.url, mock.requests = state.url.removesuffix("/v1"), state.requests
        yield mock
