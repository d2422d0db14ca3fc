import pytest
import tiny

from covey.chat_format.renderer import ChatRenderer
from covey.errors import InputError
from covey.model.config import ModelConfig
from covey.model.info import read_model_info
from covey.types import Problem

USER = {"role": "user", "content": "hi"}


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), chat=False)


def renderer(name, **settings):
    config = ModelConfig(name=name, **settings)
    return ChatRenderer(config, read_model_info(config))


def seen(name, prompt, **settings):
    return "".join(tiny.PIECES[i] for i in renderer(name, **settings).encode(Problem(id="row:1", prompt=prompt)))


@pytest.mark.parametrize(
    ("prompt", "settings", "expected"),
    [
        ("hi", {}, "<s>u:hi<end>a:"),
        ([USER], {}, "<s>u:hi<end>a:"),
        ("hi", {"chat": False}, "<s>hi"),
        ([USER], {"chat": False}, "<s>u:hi<end>a:"),
        ("<s>u:hi<end>a:", {}, "<s>u:hi<end>a:"),
        ([USER, {"role": "assistant", "content": "so"}], {}, "<s>u:hi<end>a:so"),
        ("hi", {"chat_template_kwargs": {"opening": "well"}}, "<s>u:hi<end>a:well"),
    ],
)
def test_a_chat_model_sees_one_template_and_one_bos(tiny_model, prompt, settings, expected):
    assert seen(tiny_model, prompt, **settings) == expected


def test_a_base_model_sees_plain_text(base_model, tmp_path):
    assert seen(base_model, "hi") == "<s>hi"
    assert seen(base_model, [{"role": "system", "content": "be brief"}, USER]) == "<s>be brief\n\nhi"
    with pytest.raises(InputError, match="has no chat template"):
        renderer(base_model, chat=True)
    (tmp_path / "own.jinja").write_text("q:{{ messages[0].content }}=")
    assert seen(base_model, "hi", chat_template=tmp_path / "own.jinja") == "q:hi="


def test_a_template_that_refuses_names_the_row(tiny_model, tmp_path):
    (tmp_path / "strict.jinja").write_text("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(InputError, match=r"row:1.*roles must alternate"):
        seen(tiny_model, "hi", chat_template=tmp_path / "strict.jinja")


def test_stop_ids_come_from_the_tokenizer_and_the_generation_config(tiny_model):
    assert read_model_info(ModelConfig(name=tiny_model)).stop_ids == {tiny.EOS, tiny.END}
    assert renderer(tiny_model).decode([tiny.PIECES.index("7"), tiny.END]) == "7"


def test_a_template_that_prints_the_date_prints_the_same_one_every_day(tiny_model, tmp_path):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %m %Y') }}")
    assert seen(tiny_model, "hi", chat_template=tmp_path / "dated.jinja") == "01 01 2025"
