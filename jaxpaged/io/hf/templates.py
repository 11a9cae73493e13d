"""Finds a checkpoint's chat templates, in each place where transformers has kept them."""

from collections.abc import Mapping
from typing import Any

from jaxpaged.io.hf.files import Files, damaged
from jaxpaged.models.settings import Settings

# In order of precedence. The last two are a multimodal model's, and may be all that it has.
_JSON_FILES = ("tokenizer_config.json", "chat_template.json", "processor_config.json")


def read_templates(files: Files) -> tuple[str | None, str | None]:
    """Returns the default template, and the one that replaces it when there are tools."""
    if default := files.text("chat_template.jinja"):
        return default, files.text("additional_chat_templates/tool_use.jinja")
    for name in _JSON_FILES:
        contents = files.json(name)
        try:
            templates = _named(contents, "default"), _named(contents, "tool_use")
        except ValueError as error:
            raise damaged(f"{files.name}/{name}", error) from error
        if any(templates):
            return templates
    return None, None


def _named(contents: Mapping[str, Any], name: str) -> str | None:
    template = contents.get("chat_template")
    if isinstance(template, list):
        named = (x for x in template if isinstance(x, dict) and x.get("name") == name)
        template = next(named, {}).get("template")
    elif isinstance(template, dict):
        template = template.get(name)
    elif name != "default":
        return None
    return Settings({"chat_template": template}).text("chat_template")
