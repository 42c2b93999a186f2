"""A chat in a file: its text, or the tokens that a tokenizer's template makes of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxpack._cli.cells import parsed

_TEXT_PARTS = ("text", "input_text", "output_text")
# A model reads these too, in a form that only its chat template knows.
_TEMPLATED = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
# A model's processor turns these into tokens that no tokenizer counts.
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_COUNT_ELSEWHERE = "Count each chat's tokens with the model's processor, and give those lengths."


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    """The content of each is a string, if it has any."""
    tools: object
    what: str
    """The words that say where in the file it is."""

    def text(self) -> str:
        found = [key for message in self.messages for key in _TEMPLATED if message.get(key)]
        if found or self.tools:
            raise ValueError(
                f"{self.what} has {found[0] if found else 'tools'}, whose length depends on the "
                "chat template. Give --tokenizer."
            )
        return "".join(message.get("content") or "" for message in self.messages)

    def ids(self, tokenizer: Any) -> list[int]:
        return self._applied(tokenizer, self.messages, return_dict=True)["input_ids"]

    def check_template(self, tokenizer: Any) -> None:
        """A template that expects content in parts prints nothing of a string."""
        longer = [x | {"content": f"{x.get('content') or ''} and more"} for x in self.messages]
        texts = {self._applied(tokenizer, x, tokenize=False) for x in (self.messages, longer)}
        if len(texts) == 1:
            raise ValueError(
                f"the chat template leaves out the text of {self.what}. {_COUNT_ELSEWHERE}"
            )

    def _applied(self, tokenizer: Any, messages: list[dict[str, Any]], **options: bool) -> Any:
        try:
            return tokenizer.apply_chat_template(messages, tools=self.tools, **options)
        except Exception as error:
            raise ValueError(f"{self.what} is refused by the chat template: {error}") from None


def read_chat(record: Mapping[str, Any], field: str, what: str) -> Chat:
    """The messages in `field`, with the system prompt and the tools that lie beside them."""
    messages = parsed(record[field], what)
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise ValueError(f'{what} must be a list of objects with "role" and "content".')
    if media := [key for holder in (record, *messages) for key in _MEDIA if holder.get(key)]:
        raise ValueError(f"{what} comes with {media[0]!r}, which is not text. {_COUNT_ELSEWHERE}")
    if record.get("system") and not any(message["role"] == "system" for message in messages):
        messages = [{"role": "system", "content": record["system"]}, *messages]
    tools = parsed(record.get("tools") or None, f'{what} has "tools" beside it') or None
    return Chat([_plain(message, what) for message in messages], tools, what)


def _is_message(message: object) -> bool:
    """One with no content is empty, or calls a tool. Any other keeps its text somewhere else."""
    if not isinstance(message, dict) or "role" not in message:
        return False
    others = {key for key, value in message.items() if value} - {"role", "name"}
    return message.get("content") is not None or not others or not others.isdisjoint(_TEMPLATED)


def _plain(message: dict[str, Any], what: str) -> dict[str, Any]:
    """Parquet gives each message the keys of all, as None, which a template takes for content."""
    plain = {key: x for key, x in message.items() if x is not None or key == "content"}
    if (content := plain.get("content")) is not None:
        parts = content if isinstance(content, list) else [content]
        plain["content"] = "".join(_text_of(part, what) for part in parts)
    return plain


def _text_of(part: object, what: str) -> str:
    if isinstance(part, str):
        return part
    is_text = isinstance(part, dict) and (part.get("type") or "text") in _TEXT_PARTS
    if isinstance(part, dict) and is_text and isinstance(part.get("text"), str):
        return part["text"]
    kind = part.get("type", part) if isinstance(part, dict) and not is_text else part
    raise ValueError(f"{what} has the content {kind!r:.40}, which is not text. {_COUNT_ELSEWHERE}")
