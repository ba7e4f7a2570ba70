"""Turning a chat's messages into text, by the template that comes with a tokenizer."""

from __future__ import annotations

import datetime
import functools
import re
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from onnxchain.errors import InputError, one_line
from onnxchain.loaders.pretrained.sidecars import find_sidecar, read_settings


def render_chat(messages: list[Any], tokenizer: Path, label: str) -> str:
    template, special_tokens = _template(tokenizer)
    try:
        return str(template.render(messages=messages, add_generation_prompt=False, **special_tokens))
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise InputError(f"{label}: the chat template fails: {one_line(error)}") from error


@functools.lru_cache(1)
def _template(tokenizer: Path) -> tuple[jinja2.Template, dict[str, str]]:
    config, own_file = (
        find_sidecar(tokenizer, n, fetches=True) for n in ("tokenizer_config.json", "chat_template.jinja")
    )
    settings = read_settings(config) if config else {}
    source = own_file.read_text("utf-8") if own_file else settings.get("chat_template")
    if not isinstance(source, str):
        raise InputError(f"messages need a chat template, and there is none beside {tokenizer}.")
    # A template is a stranger's program, so it runs in Jinja's sandbox.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.date(2025, 1, 1).strftime}
    tokens = {key: value for key, value in settings.items() if key.endswith("_token") and value}
    try:
        template = environment.from_string(re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", source))
    except jinja2.TemplateError as error:
        raise InputError(f"the chat template beside {tokenizer} is invalid: {one_line(error)}") from error
    return template, {key: token["content"] if isinstance(token, dict) else token for key, token in tokens.items()}


def _refuse(message: str) -> None:
    raise ValueError(message)
