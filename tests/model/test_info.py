from pathlib import Path

import pytest
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from covey.errors import InputError
from covey.model.config import ModelConfig
from covey.model.info import _read_json, read_model_info


@pytest.fixture
def failing_hub(monkeypatch, tmp_path):
    def fail_with(error):
        def download(*_, **__):
            raise error

        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("transformers.utils.hub.hf_hub_download", download)

    return fail_with


def test_an_optional_file_that_a_folder_lacks_is_none(tiny_model):
    assert not Path(tiny_model, "adapter_config.json").exists()
    assert _read_json(tiny_model, "adapter_config.json", None) is None


@pytest.mark.parametrize("error", [EntryNotFoundError("not on the hub"), LocalEntryNotFoundError("offline")])
def test_an_optional_file_that_is_neither_on_the_hub_nor_cached_is_none(failing_hub, error):
    failing_hub(error)
    assert _read_json("made-up/model", "generation_config.json", None) is None


def test_a_failed_download_is_not_taken_for_a_missing_file(failing_hub):
    failing_hub(OSError("No space left on device"))
    with pytest.raises(OSError, match="No space left"):
        _read_json("made-up/model", "generation_config.json", None)
    with pytest.raises(InputError, match=r"model\.name: .*No space left"):
        read_model_info(ModelConfig(name="made-up/model"))
