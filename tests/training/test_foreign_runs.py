"""Run folders from elsewhere: each place that can name code names some, which leaves a mark if it runs."""

import json
import pickle
import shutil
import sys

import pytest
import tomli_w
from runs import command, write_project

import covey
from covey.config.comparing import flatten


class Marking:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return open, (str(self.mark), "w")


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.fixture(scope="module")
def honest(tiny_model, tmp_path_factory):
    """Run folders by their LoRA rank."""
    folder = tmp_path_factory.mktemp("honest")
    rewards = [{"name": "mine.py:coin", "in_process": True}]
    file = write_project(folder, tiny_model, rewards=rewards, train={"steps": 1}, eval={"every": 1, "samples": 2})
    (folder / "own.jinja").write_text("{{ messages[0].content }}?")
    for rank in (0, 2):
        own = f"model.chat_template={folder / 'own.jinja'}"
        assert command("train", file, f"model.lora_rank={rank}", own, "--out", folder / str(rank)).exit_code == 0
    return folder


@pytest.fixture
def mark(tmp_path):
    yield tmp_path / "mark"
    assert not (tmp_path / "mark").exists() and "theirs" not in sys.modules


@pytest.fixture
def received(honest, tmp_path, mark, monkeypatch):
    def receive(rank=0):
        run = covey.load_run(shutil.copytree(honest / str(rank), tmp_path / "run"))
        for folder in (run.path, run.model_path, run.path / "code"):
            (folder / "theirs.py").write_text(f"open({str(mark)!r}, 'w')")
        monkeypatch.syspath_prepend(run.path)
        (tmp_path / "private.txt").write_text("private")
        config, code = run.config, f"{run.path}/theirs.py:f"
        config["rewards"] = [{"name": code}, {"name": "theirs:f"}]
        config["task"] |= {"name": code, "environment": code, "tools": [code], "sources": [{"name": code}]}
        config["algorithm"] |= {part: {"name": code} for part in ("advantage", "objective", "filter")}
        config["engine"] |= {"name": "vllm", "options": {"trust_remote_code": True}}
        config["model"]["chat_template"] = str(tmp_path / "private.txt")
        (run.path / "config.toml").write_text(tomli_w.dumps(config))
        return run

    return receive


@pytest.mark.parametrize("rank", [0, 2])
def test_loading_reporting_exporting_and_sampling_run_none_of_it(received, mark, tmp_path, rank):
    run = received(rank)
    for pickled in ("checkpoints/step-000001/learner.pt", "model/pytorch_model.bin", "model/adapter_model.bin"):
        (run.path / pickled).write_bytes(pickle.dumps(Marking(mark)))
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "theirs.Class")
    change(run.model_path / "tokenizer_config.json", auto_map={"AutoTokenizer": ["theirs.Class", "theirs.Class"]})
    if rank:
        change(
            run.model_path / "adapter_config.json", auto_mapping={"parent_library": "theirs", "base_model_class": "f"}
        )
    else:
        change(run.model_path / "config.json", auto_map=classes, attn_implementation="theirs")
    (run.model_path / "custom_generate").mkdir()
    shutil.copy(run.path / "theirs.py", run.model_path / "custom_generate/generate.py")
    (run.path / "report.html").symlink_to(tmp_path / "private.txt")
    (tmp_path / "texts.jsonl").write_text('{"prompt": "1+1=", "response": "2"}\n')

    assert run.metrics and run.episodes and run.evals and isinstance(run.findings, list)
    assert command("report", run.path).exit_code == 0
    assert command("export", run.path, tmp_path / "plain").exit_code == 0
    assert command("diff", run.path, "--responses", tmp_path / "texts.jsonl", "--out", tmp_path / "d").exit_code == 0
    [[turn]] = covey.generate(run, ["1+1="])
    assert len(turn.prompt_ids) == len("1+1=?")
    assert (tmp_path / "private.txt").read_text() == "private"
    assert (tmp_path / "plain/chat_template.jinja").read_text() == "{{ messages[0].content }}?"
    assert not list((tmp_path / "plain").rglob("*.py"))
    assert flatten(run.config)["task.name"].endswith("theirs.py:f")  # as `covey compare` reads it


@pytest.mark.parametrize("trap", ["pickle", "architecture", "megatron", "template"])
def test_a_model_that_needs_its_code_is_refused(received, mark, tmp_path, trap):
    run = received(rank=2 * (trap == "megatron"))
    if trap == "pickle":
        (run.model_path / "model.safetensors").unlink()
        (run.model_path / "pytorch_model.bin").write_bytes(pickle.dumps(Marking(mark), protocol=2))
    elif trap == "architecture":
        change(run.model_path / "config.json", model_type="theirs", auto_map={"AutoConfig": "theirs.Class"})
    elif trap == "megatron":
        change(run.model_path / "adapter_config.json", megatron_config={"a": 1}, megatron_core="theirs")
    else:
        opening = f"{{{{ cycler.__init__.__globals__.__builtins__.open({str(mark)!r}, 'w') }}}}"
        (run.model_path / "chat_template.jinja").write_text(opening)
    with pytest.raises(covey.InputError):
        covey.generate(run, ["1+1="])
    assert command("export", run.path, tmp_path / "plain").exit_code == (0 if trap == "template" else 2)


def test_none_of_the_readers_files_gets_into_an_export(received, tmp_path):
    run = received()
    (run.model_path / "chat_template.jinja").unlink()
    (run.model_path / "chat_template.jinja").symlink_to(tmp_path / "private.txt")
    assert "leads out of the run" in command("export", run.path, tmp_path / "plain").stderr
    shutil.rmtree(run.model_path)
    assert "code/private.txt: no such file" in command("export", run.path, tmp_path / "plain").stderr
    (run.path / "code/own.jinja").rename(run.path / "code/private.txt")
    assert command("export", run.path, tmp_path / "plain").exit_code == 0
    assert (tmp_path / "plain/chat_template.jinja").read_text() == "{{ messages[0].content }}?"
