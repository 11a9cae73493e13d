"""The markers and the calls of harmony, which is gpt-oss's format.

A reply is a series of messages. Each has a header, which names a channel and perhaps a recipient.
"""

import json
import re

from jaxpaged.text.call_formats import Call, CallFormat, Functions
from jaxpaged.text.messages import Json

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
REPLY_ENDS = (CALL, RETURN)  # END ends only a message.
TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, *REPLY_ENDS)

ASSISTANT = START + "assistant"
ANALYSIS, COMMENTARY, FINAL = (CHANNEL + x + MESSAGE for x in ("analysis", "commentary", "final"))
ANSWER_HEADERS = (FINAL, *(f"{CHANNEL}final {CONSTRAIN}{x}{MESSAGE}" for x in ("json", "JSON")))
# These stop short of the "=", which a token may join to the recipient.
CALL_OPENERS = (" to", f"{CHANNEL}commentary to", f"{CHANNEL}analysis to")

NAMESPACE = "functions."  # Of every tool that is not built in.
PYTHON = "python"  # It takes code, which a call holds as its argument `code`.
BUILT_IN = {"browser": ("browser.search", "browser.open", "browser.find"), PYTHON: (PYTHON,)}


def recipient_in(header: str) -> str | None:
    match = re.search(r"\bto=([^\s<]*)", header)
    return match[1] if match else None


def _read(text: str, _: Functions) -> list[Call]:
    """Parses a message to a tool, with its header."""
    header, _marker, body = text.partition(MESSAGE)
    if (recipient := recipient_in(header) or "") == PYTHON:
        return [Call(PYTHON, {"code": body})]
    return [Call(recipient.removeprefix(NAMESPACE), json.loads(body.strip() or "{}"))]


def _write(name: str, arguments: Json) -> str:
    header = f"{CHANNEL}commentary to={NAMESPACE}{name} {CONSTRAIN}json{MESSAGE}"
    return header + json.dumps(arguments, ensure_ascii=False)


CALLS = CallFormat(CHANNEL, _read, _write)
CODE_CALLS = CALLS._replace(closer=CALL, quote=None)  # Brackets do not show where code ends.
