import pytest
import runs
import tiny


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """With the tiny model's tokenizer, but another architecture, other weights and padded embeddings."""
    return tiny.save(tmp_path_factory.mktemp("other"), "gemma2", seed=1, vocab_size=64)


@pytest.fixture(scope="session", params=[0, 2], ids=["full", "lora"])
def trained(request, tiny_model, tmp_path_factory):
    """A finished run that has learnt to write digits."""
    folder = tmp_path_factory.mktemp("trained")
    rewards = [{"name": "mine.py:digits", "in_process": True}]
    task = {"train": "train.jsonl", "test": "test.jsonl", "validation": "validation.jsonl"}
    config = runs.write_project(folder, tiny_model, rewards=rewards, task=task, train={"steps": 12})
    (folder / "validation.jsonl").write_text("".join(f'{{"prompt": "{n}+8="}}\n' for n in range(6)))
    (folder / "mine.py").write_text(
        "def digits(completions, **_):\n    return [sum(map(str.isdigit, text)) / 7 for text in completions]\n"
    )
    assert runs.command("train", config, f"model.lora_rank={request.param}", "--out", folder / "run").exit_code == 0
    return folder / "run"
