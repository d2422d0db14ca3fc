"""The ways in which model families mark reasoning and tool calls, as fields of transformers' response templates.

A field's name starts with what it holds: `reasoning`, `content` or `tool_calls`. To support another family, add its
fields to `FAMILY_FIELDS`.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

Fields = Mapping[str, Mapping[str, Any]]

_NAME = r"(?P<name>[\w.\-]{1,100})"
_VERBATIM = {"content_args": {"strip": False}}
_NAMED_CALL = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_LISTED_CALLS = {"transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}, "transform_each": True}
# What is not strict JSON comes back as text, and gets a second reading that allows line breaks in strings.
_JSON = {"content": "json", "content_args": {"allow_non_json": True}}
_JSON_CALL = _JSON | {"transform": {"function": "{content}"}}

THINK: Fields = {"reasoning": {"open": "<think>", "close": "</think>", **_VERBATIM}}
CONTENT: Fields = {"content": _VERBATIM}
TAGGED_CALLS: Fields = {
    # Qwen3, Granite 4 and Hermes. Models whose chat template has no tools are asked for this format too.
    "tool_calls_json": {"open": "<tool_call>", "close": "</tool_call>", **_JSON_CALL},
    # Qwen3.5, Qwen3-Coder and Nemotron 3
    "tool_calls_xml": {
        "open_pattern": rf"(?:<tool_call>\s*+)?<function={_NAME}>",
        "close_pattern": r"</function>(?:\s*+</tool_call>)?|</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\s]{1,100})>\n?(?P<value>.*?)\n?(?:</parameter>|\Z)"},
        **_NAMED_CALL,
    },
}

_HARMONY_START = r"(?:<\|start\|>assistant)?"
_HARMONY_END = ["<|end|>", "<|call|>", "<|return|>"]

FAMILY_FIELDS: Mapping[str, Fields] = {
    # Gemma 4
    "<|channel>": {
        "reasoning_gemma": {"open_pattern": r"<\|channel>(?:thought\n?)?", "close": "<channel|>", **_VERBATIM}
    },
    "<|tool_call>": {
        "tool_calls_gemma": {
            "open_pattern": rf"<\|tool_call>(?:call:{_NAME})?",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            **_NAMED_CALL,
        }
    },
    # gpt-oss, which names a call's recipient either before or after the channel
    "<|channel|>": {
        "reasoning_harmony": {
            "open_pattern": _HARMONY_START + r"<\|channel\|>analysis<\|message\|>",
            "close": _HARMONY_END,
            **_VERBATIM,
        },
        "content_harmony": {
            "open_pattern": _HARMONY_START + r"<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>\w*)?<\|message\|>",
            "close": _HARMONY_END,
            **_VERBATIM,
        },
        "tool_calls_harmony": {
            "open_pattern": rf"{_HARMONY_START}(?:<\|channel\|>\w+)? to=(?:functions\.)?{_NAME}.{{0,60}}?<\|message\|>",
            "close": _HARMONY_END,
            **_JSON,
            **_NAMED_CALL,
        },
    },
    # Mistral, whose earlier models write one JSON list of calls
    "[THINK]": {"reasoning_mistral": {"open": "[THINK]", "close": "[/THINK]", **_VERBATIM}},
    "[TOOL_CALLS]": {
        "tool_calls_mistral": {
            "open_pattern": rf"\[TOOL_CALLS\] ?{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            **_JSON,
            **_NAMED_CALL,
        },
        "tool_calls_mistral_list": {"open": "[TOOL_CALLS]", "content": "json", **_LISTED_CALLS},
    },
    # LFM2
    "<|tool_call_start|>": {
        "tool_calls_python": {
            "open": "<|tool_call_start|>",
            "close": "<|tool_call_end|>",
            "content": "python-call-list",
            **_LISTED_CALLS,
        }
    },
    # GLM
    "<arg_key>": {
        "tool_calls_glm": {
            "open_pattern": rf"<tool_call>\s*+{_NAME}",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<arg_key>(?P<key>[^<]*+)</arg_key>\s*+<arg_value>(?P<value>.*?)(?:</arg_value>|\Z)"
            },
            **_NAMED_CALL,
        }
    },
}
"""By a mark that only its family uses, the fields to read from a model that has that mark."""


CALL_OPENINGS = ("<tool_call>", "<function=", "<|tool_call>", "<|tool_call_start|>")
CALL_CLOSINGS = ("</tool_call>", "</function>", "<tool_call|>", "<|tool_call_end|>")
"""The marks around a call, in the formats that let a model write on after it. Every closing mark ends in `>`."""


def family_fields(written: str, added_tokens: Collection[str]) -> Fields:
    """Return the fields for the marks that a model has, as tokens or in what its chat template has `written`."""
    found = (fields for mark, fields in FAMILY_FIELDS.items() if mark in written or mark in added_tokens)
    return {name: field for fields in found for name, field in fields.items()}


def bare_call_fields(tool_names: Collection[str]) -> Fields:
    """Return the field for a JSON call without tags, as Llama 3 writes it.

    An answer may be JSON too, so only the names of known tools count. The call runs to the reply's last brace.
    """
    names = "|".join(map(re.escape, tool_names))
    start = rf'\{{\s*+(?:"type":\s*+"function",\s*+)?"name":\s*+"(?:{names})",\s*+"(?:arguments|parameters)"'
    # Neither pattern consumes text, so the brace must lie ahead, or the parser would open and close it for ever.
    opens, closes = rf"(?={start}[^}}]*+\}})", r"(?<=\})(?=[^}]*+\Z)"
    return {"tool_calls": {"open_pattern": opens, "close_pattern": closes, **_JSON_CALL}}
