"""Small chat templates of our own in each family's format, and a byte-level tokenizer for them."""

from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from covey.chat_format.renderer import ChatRenderer
from covey.model.config import ModelConfig


class Family(NamedTuple):
    """`call` and `answer` are what its model writes, with THOUGHT, NUMBER and NOTE to fill in."""

    template: str
    call: str
    answer: str
    special: tuple[str, ...] = ()
    stops: tuple[str, ...] = ("<end>",)


def chat(reasoning, call, opening="", between="", tools="{{ tools | tojson if tools }}"):
    """A template whose `reasoning` may use `r`, and whose `call` may use `f`."""
    return (
        tools + "{% for m in messages %}<turn>{{ m.role }}\n{% set r = m.reasoning_content %}"
        "{% if r %}" + reasoning + "{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% if not loop.last %}" + between
        + "{% endif %}{% endfor %}<end>{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant\n" + opening + "{% endif %}"
    )  # fmt: skip


def each_argument(written, between=""):
    return (
        "{% for k, v in f.arguments | items %}" + written + "{{ '' if loop.last else '" + between + "' }}{% endfor %}"
    )


THINK = "<think>{{ r }}</think>"
ARGUMENTS = '{"a": NUMBER, "note": "NOTE"}'
NO_TOOLS = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
HARMONY = (
    "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('one or the other') }}{% endif %}"
    "{% if m.thinking and (loop.last or messages[-1].role != 'assistant' or messages[-1].tool_calls) %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
GEMMA_VALUE = """{{ k }}:{{ '<|"|>' ~ v ~ '<|"|>' if v is string else v }}"""
GEMMA = (  # results continue the model's own turn
    "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'tool' %}{{ m.content }}<tool_response|>"
    "{% else %}{% if loop.first or loop.previtem.role != 'tool' %}<turn>{{ m.role }}\n{% endif %}"
    "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}<channel|>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{% set f = c.function %}<|tool_call>call:{{ f.name }}{{ '{' }}"
    + each_argument(GEMMA_VALUE, ",")
    + "}<tool_call|>{% endfor %}{{ '<|tool_response>' if m.tool_calls else '<end>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<turn>assistant\n{% endif %}"
)
NINE_CHARACTERS = "{% if c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
JSON_CALL = f'{{"name": "add", "arguments": {ARGUMENTS}}}'

FAMILIES = {
    "qwen3": Family(
        chat(THINK, "<tool_call>\n{{ f | tojson }}\n</tool_call>"),
        f"<think>THOUGHT</think><tool_call>\n{JSON_CALL}\n</tool_call><end>",
        "<think>THOUGHT</think>42<end>",
    ),
    "qwen3.5": Family(
        chat(
            THINK,
            "<tool_call>\n<function={{ f.name }}>\n"
            + each_argument("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
            + "</function>\n</tool_call>",
            opening="<think>",
        ),
        "THOUGHT</think><tool_call>\n<function=add>\n<parameter=a>\nNUMBER\n</parameter>\n"
        "<parameter=note>\nNOTE\n</parameter>\n</function>\n</tool_call><end>",
        "THOUGHT</think>42<end>",
    ),
    "gpt-oss": Family(
        HARMONY,
        "<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant to=functions.add<|channel|>commentary json"
        f"<|message|>{ARGUMENTS}<|call|>",
        "<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>",
        ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"),
        ("<|return|>", "<|call|>"),
    ),
    "gemma4": Family(
        GEMMA,
        '<|channel>thought\nTHOUGHT<channel|><|tool_call>call:add{a:NUMBER,note:<|"|>NOTE<|"|>}<tool_call|>'
        "<|tool_response>",
        "<|channel>thought\nTHOUGHT<channel|>42<end>",
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<tool_response|>"),
        ("<end>", "<|tool_response>"),
    ),
    "lfm2.5": Family(
        chat(
            THINK,
            "<|tool_call_start|>[{{ f.name }}("
            + each_argument("{{ k }}={{ v | tojson }}", ", ")
            + ")]<|tool_call_end|>",
        ),
        '<think>THOUGHT</think><|tool_call_start|>[add(a=NUMBER, note="NOTE")]<|tool_call_end|><end>',
        "<think>THOUGHT</think>42<end>",
        ("<|tool_call_start|>", "<|tool_call_end|>", "<think>", "</think>"),
    ),
    "glm": Family(
        chat(
            THINK,
            "<tool_call>{{ f.name }}"
            + each_argument("<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>")
            + "</tool_call>",
        ),
        "<think>THOUGHT</think><tool_call>add<arg_key>a</arg_key><arg_value>NUMBER</arg_value>"
        "<arg_key>note</arg_key><arg_value>NOTE</arg_value></tool_call><end>",
        "<think>THOUGHT</think>42<end>",
    ),
    "llama3.1": Family(
        chat(THINK, """{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}"""),
        f'<think>THOUGHT</think>{{"name": "add", "parameters": {ARGUMENTS}}}<end>',
        "<think>THOUGHT</think>42<end>",
    ),
    "mistral": Family(
        chat("[THINK]{{ r }}[/THINK]", NINE_CHARACTERS + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        f"[THINK]THOUGHT[/THINK][TOOL_CALLS]add[ARGS]{ARGUMENTS}<end>",
        "[THINK]THOUGHT[/THINK]42<end>",
        ("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"),
    ),
    "no tools": Family(
        NO_TOOLS,
        f"<think>\nTHOUGHT\n</think>\n<tool_call>{JSON_CALL}</tool_call><end>",
        "<think>\nTHOUGHT\n</think>\n42<end>",
    ),
}


def tokenizer(family):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=family.stops[0], chat_template=family.template)
    made.add_tokens(["<turn>", *family.special, *family.stops], special_tokens=True)
    return made


def new_renderer(family, **attributes):
    made = tokenizer(family)
    vars(made).update(attributes)
    stop_ids = frozenset(made.convert_tokens_to_ids(list(family.stops)))
    info = SimpleNamespace(
        tokenizer=made, processor=None, multimodal=False, stop_ids=stop_ids, context=None, key="model", base="tiny"
    )
    return ChatRenderer(ModelConfig(), info), info


@cache
def renderer(name):
    return new_renderer(FAMILIES[name])[0]


def parse(name, reply, tools=None, prompt="?", **settings):
    encode = renderer(name).encode_after
    return renderer(name).parser.parse(encode("", reply), encode("", prompt), tools, **settings)
