"""Parsing a sampled reply into reasoning, content and tool calls, with transformers' response parser."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import groupby, islice
from typing import Any, NamedTuple

from covey.chat_format import formats
from covey.chat_format.template import PROBE_ARGUMENTS, PROBE_TOOLS, ChatTemplate
from covey.chat_format.tool_calls import MAX_CALL_CHARACTERS, MAX_DEPTH, within_depth
from covey.errors import InputError
from covey.types import Message

ToolSchemas = Sequence[Mapping[str, Any]] | None

UNREADABLE_CALL = "the call cannot be read: it needs a tool's name, and arguments in the format that was shown"

_OPENING_TOKENS = 12  # how much of a prompt's end is searched for reasoning that it opened
_MAX_REGIONS = 256  # in a reply with calls, since the parser searches the rest of the reply after each one
_BREAK = "\ufdd2"  # a noncharacter, put into a special token that the model spelt out, so that it matches nothing
_TEXT_TAG = re.compile(r"</?(?:think|tool_call|arg_key|arg_value)>")  # part of the text even as special tokens
_THINK_TAG = re.compile(r"</?think>")
_CALL_MARKS = (*formats.CALL_OPENINGS, *formats.CALL_CLOSINGS)
_CLOSING = re.compile("|".join(map(re.escape, formats.CALL_CLOSINGS)))
_DANGLING = re.compile(rf"({_CLOSING.pattern})\s*+</?\Z")  # a token such as `><` ends one tag and starts the next
_MISTRAL_JSON = re.compile(r"\[ARGS\]\s*+|\[TOOL_CALLS\]\s*+(?=\[)")
_TAIL_TOKENS = 40  # room for a closing mark, some white space and an opening mark, at one character per token
_BROKEN_CALL = (ValueError, KeyError, RecursionError, TypeError, AttributeError)  # the last two, from an odd schema


class Reply(NamedTuple):
    """One reading of a reply. See `Turn.text` and `Turn.message`."""

    text: str
    message: Message


class _Region(NamedTuple):
    """A stretch of a reply, and the response template's field that matched it."""

    field: str
    value: Any

    @property
    def is_reasoning(self) -> bool:
        return _is_reasoning(self.field)


class ReplyParser:
    """Reads the replies of one model.

    The response template is the tokenizer's, if it has one. Otherwise it has `<think>` and `<tool_call>` tags, and the
    formats whose marks the chat template writes or the tokenizer has.
    """

    def __init__(self, tokenizer: Any, template: ChatTemplate, stop_ids: frozenset[int]) -> None:
        self._tokenizer, self._template, self._stop_ids = tokenizer, template, stop_ids
        added = tokenizer.added_tokens_decoder
        family = formats.family_fields(template.sample, {token.content for token in added.values()})
        family = {name: field for name, field in family.items() if _can_parse(field)}
        built_in = {**formats.CONTENT, **formats.THINK, **formats.TAGGED_CALLS, **family}
        fields = _tokenizers_fields(tokenizer, template) or built_in
        self._text_fields, self._fields = _Fields(built_in), _Fields(fields)

        mentioned = f"{fields!r} {template.sample}".replace("\\", "")
        self._marks = {id: token.content for id, token in added.items() if token.special and token.content in mentioned}
        hidden = sorted((mark for mark in self._marks.values() if not _TEXT_TAG.fullmatch(mark)), key=len, reverse=True)
        self._hidden = re.compile("|".join(map(re.escape, hidden)) or "(?!)")
        self.rewrites_text = bool(family.keys() - {"tool_calls_glm"})
        """Whether a reply's `text` may have tags in place of the model's own marks."""
        self._opening = lru_cache(256)(self._find_opening)
        self._may_close = cache(lambda id: ">" in self._decode([id]))

    @property
    def reads_own_calls(self) -> bool:
        """Whether a call that the chat template writes is read back unchanged."""
        written = self._template.written_call
        start = written.find(PROBE_ARGUMENTS["key"])
        stops = (written.find(self._tokenizer.decode([id]), start) for id in self._stop_ids)
        reply = written[: min((end for end in stops if end > start), default=len(written))]
        calls = self._read(self._fields, "", reply, PROBE_TOOLS, 0).message.get("tool_calls", ())
        return [call["function"] for call in calls] == [{"name": "probe", "arguments": PROBE_ARGUMENTS}]

    def parse(
        self, ids: Sequence[int], prompt_ids: Sequence[int], tools: ToolSchemas = None, prefill: str = "", turn: int = 0
    ) -> Reply:
        """Parse the sampled `ids` that followed `prompt_ids`.

        Calls are read only if there are `tools`, whose schemas give the arguments their types. `prefill` is the start
        of the reply, if the prompt ends with one. `turn` counts an episode's replies, and makes the calls' ids unique.
        """
        began = prefill or self._opening(tuple(prompt_ids[-_OPENING_TOKENS:]))
        sampled = self._decode(ids[:-1] if ids and ids[-1] in self._stop_ids else ids)
        return self._read(self._fields, began, _DANGLING.sub(r"\1", sampled) if tools else sampled, tools, turn)

    def end_of_calls(
        self, ids: Sequence[int], prompt_ids: Sequence[int], tools: ToolSchemas, prefill: str = ""
    ) -> int | None:
        """Return the number of tokens up to the end of a reply's calls, if it goes on with anything but a call."""
        text = self._decode(ids[:-1] if ids and ids[-1] in self._stop_ids else ids)

        def tokens_to(end: int) -> int:
            return bisect_left(range(len(ids)), end, key=lambda count: len(self._decode(ids[:count])))

        for closing in _closings_before_text(text):
            count = tokens_to(closing.end())
            message = self.parse(ids[:count], prompt_ids, tools, prefill).message
            # A mark in the reasoning closes no call, and nor does XML's in the arguments of a JSON call.
            if "tool_calls" in message or ("tool_call_error" in message and closing[0] != "</function>"):
                return count
        for end in _json_ends_before_text(text):
            if "tool_calls" in self.parse(ids[: (count := tokens_to(end))], prompt_ids, tools, prefill).message:
                return count
        return None

    def may_run_on(self, ids: Sequence[int]) -> bool:
        """Whether the last tokens write on after a closing mark. It is cheap enough to ask at every token."""
        tail = ids[-_TAIL_TOKENS:]
        return any(map(self._may_close, tail)) and any(_closings_before_text(self._decode(tail)))

    def parse_text(self, text: str, tools: ToolSchemas = None, prefill: str = "", turn: int = 0) -> Reply:
        """Parse a reply that was written or edited as text, and so has no token ids."""
        return self._read(self._text_fields, "" if text.startswith(prefill) else prefill, text, tools, turn)

    def _decode(self, ids: Sequence[int]) -> str:
        """Decode ids, keeping only the special tokens that mark something."""
        pieces = []
        for is_mark, run in groupby(ids, self._marks.__contains__):
            if is_mark:
                pieces += [self._marks[id] for id in run]
            else:
                text = self._tokenizer.decode(list(run), skip_special_tokens=True, clean_up_tokenization_spaces=False)
                pieces.append(self._hidden.sub(lambda spelt: _BREAK.join(spelt[0]), text))
        return "".join(pieces)

    def _find_opening(self, last_ids: tuple[int, ...]) -> str:
        """Return the mark with which a prompt's last tokens open the reasoning, or "" if they do not."""
        tail = self._decode(last_ids)
        marks = (mark for pattern in self._fields.reasoning_starts for mark in pattern.finditer(tail))
        return next((tail[mark.start() :] for mark in marks if not tail[mark.end() :].strip()), "")

    def _read(self, fields: "_Fields", began: str, sampled: str, tools: ToolSchemas, turn: int) -> Reply:
        whole, error = began + sampled, None
        first_tag = _THINK_TAG.search(whole)
        if first_tag and first_tag[0] == "</think>" and not any(p.search(whole) for p in fields.reasoning_starts):
            whole = f"<think>{whole}"  # the prompt opened it earlier than its last tokens
        try:
            regions = fields.regions(whole, tools)
        except _BROKEN_CALL:
            regions, error = fields.regions(whole, None), UNREADABLE_CALL
        # The empty reasoning that some templates write into the prompt is no part of the text. Open reasoning is.
        is_open = bool(began) and any(last.is_reasoning for last in fields.regions(f"{began}.", None)[-1:])
        text = began + sampled if is_open else sampled
        if self._hidden.search(text) or any(r.is_reasoning and r.field not in fields.think_fields for r in regions):
            text = _with_tags(regions).removeprefix("" if is_open else began)
        message = _message(regions, turn, self._clean) | ({"tool_call_error": error} if error else {})
        return Reply(self._clean(text), message)

    def _clean(self, text: str) -> str:
        return self._hidden.sub("", text).replace(_BREAK, "")


def parse_tagged_calls(text: str, tools: ToolSchemas) -> dict[str, Any]:
    """Return the `tool_calls` or `tool_call_error` of a text in the form of `Turn.text`. No tokenizer is needed."""
    if not tools or not any(mark in text for mark in ("<tool_call>", "<function=", '"name"')):
        return {}
    if (first_tag := _THINK_TAG.search(text)) and first_tag[0] == "</think>":
        text = f"<think>{text}"
    try:
        calls = _message(_tagged_fields().regions(text, tools), 0, str).get("tool_calls")
    except _BROKEN_CALL:
        return {"tool_call_error": UNREADABLE_CALL}
    return {"tool_calls": calls} if calls else {}


class _Fields:
    """The fields of a response template, compiled with and without those for tool calls."""

    def __init__(self, fields: formats.Fields) -> None:
        self._all = _compile(fields)
        self._no_calls = _compile({name: field for name, field in fields.items() if not _is_calls(name)})
        starts = {name: field.open_re for name, field in self._no_calls.fields.items() if field.open_re}
        self._starts = list(starts.values())
        self._call_starts = [field.open_re for name, field in self._all.fields.items() if _is_calls(name)]
        self.reasoning_starts = [start for name, start in starts.items() if _is_reasoning(name)]
        self.think_fields = {name for name, start in starts.items() if start.search("<think>\n")}

    def regions(self, text: str, tools: ToolSchemas) -> list[_Region]:
        """Split a reply into its reasoning, content and single calls, in order. Raise if a call is broken."""
        others = sum(len(start.findall(text)) for start in self._starts)
        calls = sum(len(start.findall(text)) if start else 1 for start in self._call_starts) if tools else 0
        if calls and calls + others > _MAX_REGIONS:
            raise ValueError("too many regions")
        schemas = [_with_definitions(tool.get("function") or tool) for tool in tools or ()]
        regions = [_Region("content", text)]
        if calls or others:
            regions = list(_split(self._all if calls else self._no_calls, text, schemas))
        if schemas and not calls and regions and regions[-1].field == "content" and '"name"' in regions[-1].value:
            bare = _bare_call_template(tuple(str(schema.get("name")) for schema in schemas))
            regions[-1:] = _split(bare, regions[-1].value, schemas)
        return regions


def _closings_before_text(text: str) -> Iterator[re.Match[str]]:
    """Yield each closing mark of a call that is followed by text which cannot be, or become, another call's mark."""
    for closing in islice(_CLOSING.finditer(text), _MAX_REGIONS):
        rest = text[closing.end() :].lstrip()
        if not any(mark.startswith(rest[: len(mark)]) for mark in _CALL_MARKS):
            yield closing


def _json_ends_before_text(text: str) -> Iterator[int]:
    """Like `_closings_before_text` for Mistral's calls, which have no closing mark and end where their JSON does."""
    for opening in islice(_MISTRAL_JSON.finditer(text), _MAX_REGIONS):
        try:
            _, end = json.JSONDecoder(strict=False).raw_decode(text, opening.end())
        except _BROKEN_CALL:
            continue
        if (rest := text[end:].lstrip()) and not rest.startswith("[TOOL_CALLS]"):
            yield end


@cache
def _tagged_fields() -> _Fields:
    return _Fields({**formats.CONTENT, **formats.THINK, **formats.TAGGED_CALLS})


def _message(regions: Sequence[_Region], turn: int, clean: Callable[[str], str]) -> dict[str, Any]:
    thoughts = [region.value.strip() for region in regions if region.is_reasoning]
    calls = [region.value for region in regions if region.field == "tool_calls"]
    content = clean("".join(region.value for region in regions if region.field == "content"))
    message: dict[str, Any] = {"role": "assistant", "content": content.strip() if thoughts or calls else content}
    if reasoning := clean("\n".join(thoughts)).strip():
        message["reasoning_content"] = reasoning
    if calls:  # Mistral's templates ask for ids of nine letters and digits
        ids = (f"c{turn:04}{index:04}" for index in range(len(calls)))
        message["tool_calls"] = [{"id": next(ids), "type": "function", "function": call} for call in calls]
    return message


def _split(template: Any, text: str, tools: ToolSchemas) -> Iterator[_Region]:
    from transformers.utils.chat_parsing import ResponseParser

    parser = ResponseParser(template, prefix="", tools=tools)
    for event in (*parser.feed(text), *parser.finalize()[1]):
        if event["type"] != "region_close":
            continue
        field, value = event["field"], event["value"]
        if _is_calls(field):
            yield from (
                _Region("tool_calls", _validate_call(call)) for call in (value if type(value) is list else [value])
            )
        else:
            yield _Region(field if _is_reasoning(field) else "content", str(value))


def _validate_call(call: Any) -> dict[str, Any]:
    """Return a parsed call as its name and arguments. Raise `ValueError` if it could not be run and replayed."""

    def decoded(value: Any) -> Any:
        return json.loads(value, strict=False) if isinstance(value, str) else value

    match decoded(call.get("function", call) if isinstance(call, dict) else call):
        case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
            arguments = decoded(given)
            if isinstance(arguments, dict) and within_depth(arguments, MAX_DEPTH):
                written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False, allow_nan=False)
                if len(written.encode()) <= MAX_CALL_CHARACTERS:  # encoding also refuses half a character
                    return json.loads(written.replace(_BREAK, ""))
    raise ValueError("not a call")


def _with_tags(regions: Sequence[_Region]) -> str:
    """Write a reply with `<think>` and `<tool_call>` tags. Reasoning that nothing follows is left open."""

    def write(region: _Region) -> str:
        if region.is_reasoning:
            return f"<think>{_THINK_TAG.sub(' ', region.value)}{'' if region is regions[-1] else '</think>'}"
        if region.field == "tool_calls":
            return f"<tool_call>{json.dumps(region.value, ensure_ascii=False)}</tool_call>"
        return region.value

    return "".join(map(write, regions))


def _with_definitions(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Put each `$ref` of a function's parameters in place, since the parser takes types only from there."""
    parameters = schema.get("parameters")
    if not isinstance(parameters, dict) or not isinstance(parameters.get("$defs"), dict):
        return dict(schema)

    def resolved(part: Any) -> Any:
        match part:
            case {"anyOf": list(choices)}:
                return {"anyOf": [resolved(choice) for choice in choices]}
            case {"$ref": str(path)}:
                return parameters["$defs"].get(path.rpartition("/")[2], part)
        return part

    properties = {name: resolved(part) for name, part in (parameters.get("properties") or {}).items() if part}
    return {**schema, "parameters": {"properties": properties}}


def _tokenizers_fields(tokenizer: Any, template: ChatTemplate) -> formats.Fields | None:
    """Return the fields of the tokenizer's response template, with the tags for whatever it does not cover."""
    if not (given := getattr(tokenizer, "response_template", None)):
        return None
    try:
        fields = {name: {**field, "optional": True} for name, field in given["fields"].items()}
        _compile(fields)
    except (*_BROKEN_CALL, TypeError, AttributeError) as error:
        raise InputError(f"the response_template in the model's tokenizer_config.json is not valid: {error}") from None
    has_calls = any(map(_is_calls, fields)) and not template.is_extended
    return {
        **({} if any(map(_is_reasoning, fields)) else formats.THINK),
        **({} if has_calls else formats.TAGGED_CALLS),
        **fields,
    }


@lru_cache(64)
def _bare_call_template(tool_names: tuple[str, ...]) -> Any:
    return _compile({**formats.CONTENT, **formats.bare_call_fields(tool_names)})


def _compile(fields: formats.Fields) -> Any:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    # The anchor finds a reply's start in a prompt. It is never used, as the parser is given only the reply.
    return load_response_template({"start_anchor_pattern": r"\A", "fields": dict(fields)})


def _can_parse(field: Mapping[str, Any]) -> bool:
    """Whether transformers has a parser for a field's content. That for LFM2's calls came in 5.24."""
    from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS

    return field.get("content", "text") in CONTENT_PARSERS


def _is_reasoning(field: str) -> bool:
    return field.startswith(("reasoning", "thinking"))


def _is_calls(field: str) -> bool:
    return field.startswith("tool_calls")
