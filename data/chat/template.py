"""Turns a conversation into ids, by its chat template, and finds the targets among them.

Few templates say which text is the assistant's, so we find out. The conversation is rendered again
with one turn replaced by a placeholder. The text that changes is that turn's, and the special token
that follows it is the end of the turn.

`transformers` does the rendering, in Jinja's sandbox. It is imported only when a template is used.
"""

import datetime
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from data import marks
from data.chat.conversations import Conversation, Message
from data.config import CorpusError
from data.ids import Ids
from data.readers.records import BadRecord
from data.tokenizer import Tokenizer, make_tokenizer

SIMPLE = "simple"
_SIMPLE_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '### ' + message.role + '\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{{ '### assistant\\n' if add_generation_prompt else '' }}"
)
_PLACEHOLDER = "\ufdd0"  # not a character of any text
_CALLS = ("tool_calls", "function_call")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TODAY = datetime.datetime(2025, 1, 1)
_CALL_FOR_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_EXAMPLE = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Hello."}]


class UnknownTargets(BadRecord):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the targets cannot be found, because the chat template {cause}")


def template_text(name: str | None, tokenizer: Tokenizer) -> str:
    """Return the template that `data.chat_template` names, or by default the tokenizer's own."""
    if name == SIMPLE:
        return "{{ bos_token }}" * bool(tokenizer.begin_of_text) + _SIMPLE_TEMPLATE
    if name and (name.endswith(".jinja") or Path(name).expanduser().is_file()):
        try:
            return Path(name).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise CorpusError(f"cannot read data.chat_template={name}: {error}") from error
    try:
        template = own_template(make_tokenizer(name, ()) if name else tokenizer)
    except CorpusError as error:
        raise CorpusError(
            f"data.chat_template={name} is not {SIMPLE}, a .jinja file or a model: {error}"
        ) from error
    if not template:
        raise CorpusError(
            f"{name or 'the tokenizer'} has no chat template. Set data.chat_template to {SIMPLE}, "
            "to a .jinja file, or to a model that has one and the same special tokens"
        )
    return template


def own_template(tokenizer: Tokenizer) -> str | None:
    template = tokenizer.hub_configs().get("tokenizer_config.json", {}).get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template


def _with_fixed_date(text: str) -> str:
    """Some templates write today's date. The tokens must be the same whenever they are prepared."""
    text = _CALL_FOR_DATE.sub(lambda call: json.dumps(_TODAY.strftime(call[2])), text)
    if "strftime_now(" in text:
        raise CorpusError("the chat template gives strftime_now a format that is not a constant")
    return text


class ChatTemplate:
    """A template with its tokenizer. Raises `CorpusError` if it fails on the simplest conversation.

    Attributes:
        end_of_turn: The id that ends the assistant's turn in that conversation.
    """

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        import transformers

        inner = tokenizer.to_hub()
        if inner is None:
            raise CorpusError("a chat template needs a tokenizer, and these tokens have none")
        inner.post_processor = None  # it may leave spaces out of the tokens' offsets
        self._tokenizer = inner
        added = inner.get_added_tokens_decoder()
        self._special_ids = [number for number, token in added.items() if token.special]

        config = tokenizer.hub_configs().get("tokenizer_config.json", {})
        named = dict.fromkeys(["bos_token", "eos_token"], inner.id_to_token(tokenizer.end_of_text))
        named |= {key: token for key, token in config.items() if key.endswith("_token")}
        self._renderer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=inner, chat_template=_with_fixed_date(text), **named
        )
        try:
            example = marks.PackedSequence.of(self.encode(Conversation(_EXAMPLE, [1])))
        except BadRecord as error:
            raise CorpusError(f"{error}. Try data.chat_template={SIMPLE}") from error
        self.end_of_turn = int(example.ids[example.is_target][-1])

    def prompt(self, messages: list[Message]) -> list[int]:
        """Return the ids after which the assistant's next turn begins."""
        text = self._render(messages, add_generation_prompt=True)
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode(self, conversation: Conversation, most_tokens: float = np.inf) -> Ids:
        """Return the conversation's marked ids. If there are over `most_tokens`, none is marked."""
        text = self._render(conversation.messages, tools=conversation.tools)
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        ids = np.array(encoding.ids, np.int64)
        is_target = np.zeros(len(ids), bool)
        if len(ids) > most_tokens:  # it will be left out, and each turn costs a rendering
            return marks.marked(ids, is_target)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        special = np.flatnonzero(np.isin(ids, self._special_ids))
        for index in conversation.trained:
            start, end = self._span_of(index, conversation, text)
            closing = special[starts[special] >= end][:1]
            if not len(closing) or text[end : starts[closing[0]]].strip():
                raise UnknownTargets("ends the assistant's turn with none of the special tokens")
            first = int(np.searchsorted(ends, start, side="right"))
            if first in special and starts[first] < start:  # it has swallowed the turn's spaces
                first += 1
            is_target[first : closing[0] + 1] = True
        return marks.marked(ids, is_target)

    def _span_of(self, index: int, conversation: Conversation, text: str) -> tuple[int, int]:
        """Return where message `index` is in `text`, without what the template puts around it."""
        messages = list(conversation.messages)
        message = messages[index]
        messages[index] = {"role": message["role"], "content": _PLACEHOLDER}
        before, *others = self._render(messages, tools=conversation.tools).split(_PLACEHOLDER)
        if len(others) != 1:
            raise UnknownTargets(f"writes the assistant's text {len(others)} times")
        if not text.endswith(others[0]):
            raise UnknownTargets("writes later turns by what the assistant has said")
        end = len(text) - len(others[0])
        start = min(len(os.path.commonprefix([before, text])), end)  # noqa: RUF071 (not paths)

        self._check_calls_are_written(index, conversation, text)
        if any(message.get(key) for key in _REASONING):
            # The placeholder's turn may open its reasoning in the same way, but a model must too.
            start = min(start, self._end_of_prompt(index, conversation, text))
        content = message["content"].strip()
        written = text[:end].rstrip()
        if content and written.endswith(content):  # it may begin as a placeholder's turn does
            return min(start, len(written) - len(content)), end
        # A template may leave parts out, such as the reasoning, and may add a turn's tool calls.
        has_more = any(message.get(key) for key in (*_CALLS, *_REASONING))
        if not has_more and "".join(text[start:end].split()) not in "".join(content.split()):
            raise UnknownTargets("changes the assistant's text")
        return start, end

    def _check_calls_are_written(self, index: int, conversation: Conversation, text: str) -> None:
        """Otherwise the model would learn to answer with nothing where it should call a tool."""
        for key in filter(conversation.messages[index].get, _CALLS):
            messages = list(conversation.messages)
            messages[index] = {name: v for name, v in messages[index].items() if name != key}
            if self._render(messages, tools=conversation.tools) == text:
                raise UnknownTargets(f"leaves out the assistant's {key}")

    def _end_of_prompt(self, index: int, conversation: Conversation, text: str) -> int:
        """Return where a model takes over to write message `index`, or else the end of `text`."""
        earlier, tools = conversation.messages[:index], conversation.tools
        prompt = self._render(earlier, tools=tools, add_generation_prompt=True)
        has_header = prompt != self._render(earlier, tools=tools)
        return len(prompt if has_header and text.startswith(prompt) else text)

    def _render(self, messages: list[Message], **options: Any) -> str:
        try:
            text = self._renderer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template can raise anything
            cause = " ".join(str(error).split())
            raise BadRecord(f"the chat template fails: {cause:.200}") from error
        return str(text)
