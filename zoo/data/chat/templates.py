"""Chat templates, rendered in Jinja's immutable sandbox as `transformers` renders them."""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from zoo.data.readers.records import Conversation
from zoo.data.tokenizers import Tokenizer
from zoo.errors import UserError

# For a model that has none. Runs rely on it, so it never changes.
_DEFAULT = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content | trim }}"
    "{{ eos_token if message.role == 'assistant' }}\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_REASONING = ("reasoning_content", "thinking", "reasoning")


def default(tokenizer: Tokenizer) -> str:
    """The template for a tokenizer that has none. It starts as that tokenizer's texts do."""
    return "{{ bos_token }}" * bool(tokenizer.prefix) + _DEFAULT


def tells_date(tokenizer: Tokenizer) -> bool:
    """Whether a conversation's tokens may depend on the day that it is rendered."""
    return any("strftime_now" in source for source in tokenizer.chat_templates.values())


class Template:
    """A tokenizer's chat template, or else the default. `day` is the date that it is told."""

    def __init__(self, tokenizer: Tokenizer, day: datetime.date) -> None:
        self._name, self._sources = tokenizer.name, tokenizer.chat_templates
        self.is_default = not self._sources
        self._sources = self._sources or {"default": default(tokenizer)}
        self._names = {**tokenizer.special_tokens, "strftime_now": lambda form: day.strftime(form)}

    def render(self, conversation: Conversation, place: str, *, as_prompt: bool = False) -> str:
        """The conversation as text. As a prompt, it ends where the assistant's answer begins."""
        uses_tools = conversation.tools and "tool_use" in self._sources
        if (source := self._sources.get("tool_use" if uses_tools else "default")) is None:
            raise UserError(f"{self._name} has no chat template called 'default'; name one so")
        if self.is_default and any("tool_calls" in each for each in conversation.messages):
            raise UserError(f"{place}: the default chat template has no tool calls; give text")
        try:
            return _compiled(source).render(
                messages=list(map(_with_reasoning, conversation.messages)),
                tools=list(conversation.tools) or None,
                documents=None,
                add_generation_prompt=as_prompt,
                **self._names,
            )
        except jinja2.TemplateSyntaxError as error:
            where = f"the chat template of {self._name}, line {error.lineno},"
            raise UserError(f"{where} is broken ({error}); mend it") from None
        except Exception as error:  # a template can cause any kind
            raise UserError(
                f"{place}: the chat template of {self._name} refuses it ({error}); "
                "change the conversation, or the template"
            ) from None


def _with_reasoning(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates differ in what they call a message's reasoning, so it gets both usual names."""
    found = next((message[key] for key in _REASONING if key in message), None)
    return {**(dict.fromkeys(_REASONING[:2], found) if found is not None else {}), **message}


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    return environment.from_string(source)


class _Generation(ext.Extension):
    """Lets `{% generation %}` through. Few templates have it, so targets are found without it."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    known = {key: options[key] for key in ("separators", "sort_keys") if key in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **known)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
