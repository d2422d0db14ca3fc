from types import SimpleNamespace

import tiny
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from covey.chat_format.conversation import Conversation
from covey.chat_format.renderer import ChatRenderer
from covey.chat_format.replies import Reply
from covey.model.config import ModelConfig
from covey.types import Problem

# As Qwen3's does, it keeps only what follows the thinking of past replies. Here "?" ends the thinking.
FORGETFUL = tiny.TEMPLATE.replace("m.content", "m.content.split('?')[-1] if m.role == 'assistant' else m.content")
AB = len(tiny.PIECES)
VOCABULARY = {piece: i for i, piece in enumerate([*tiny.PIECES, "ab"])}


def start(template, prompt="go", **kwargs):
    """With a tokenizer that would write "ab" as one token."""
    core = Tokenizer(models.BPE(VOCABULARY, [("a", "b")], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.chat_template = template
    source = SimpleNamespace(
        tokenizer=tokenizer, processor=None, multimodal=False, stop_ids=frozenset({tiny.EOS, tiny.END})
    )
    conversation = Conversation(
        ChatRenderer(ModelConfig(chat_template_kwargs=kwargs), source), Problem(id="p", prompt=prompt)
    )

    def say(text, observation, stop=(tiny.END,)):
        """A letter at a time, whatever the tokenizer would do."""
        ids = [*(VOCABULARY[letter] for letter in text), *stop]
        conversation.add(
            Reply(text, {"role": "assistant", "content": text}), ids, [{"role": "user", "content": observation}]
        )
        return tokenizer.decode(conversation.ids)

    return conversation, say


def test_a_reply_keeps_the_ids_that_were_sampled():
    conversation, say = start(tiny.TEMPLATE)
    assert say("ab", "x") == "<s>u:go<end>a:ab<end>u:x<end>a:"
    assert AB not in conversation.ids
    before = conversation.ids
    assert say("c", "ab") == "<s>u:go<end>a:ab<end>u:x<end>a:c<end>u:ab<end>a:"
    assert conversation.ids[: len(before)] == before
    assert conversation.ids.count(AB) == 1


def test_the_template_ends_a_reply_that_was_cut_off_or_stopped_otherwise():
    _, say = start(tiny.TEMPLATE)
    say("b", "x", stop=())
    assert say("c", "y", stop=(tiny.EOS,)) == "<s>u:go<end>a:b<end>u:x<end>a:c<end>u:y<end>a:"


def test_rewritten_history_is_rendered_anew_from_where_it_changed():
    conversation, say = start(FORGETFUL)
    say("ab", "x")
    assert say("hmm?c", "y") == "<s>u:go<end>a:ab<end>u:x<end>a:c<end>u:y<end>a:"
    assert AB not in conversation.ids


def test_an_opening_that_the_template_drops_from_past_replies():
    _, say = start(FORGETFUL, opening="?")
    assert say("c", "x") == "<s>u:go<end>a:c<end>u:x<end>a:?"
    assert say("d", "y") == "<s>u:go<end>a:c<end>u:x<end>a:d<end>u:y<end>a:?"


def test_a_reply_that_the_prompt_began():
    _, say = start(tiny.TEMPLATE, [{"role": "user", "content": "go"}, {"role": "assistant", "content": "so"}])
    assert say("on", "x") == "<s>u:go<end>a:soon<end>u:x<end>a:"


def test_a_model_with_no_template():
    _, say = start(None)
    assert say("c", "x") == "go\n\nc\n\nx"
