"""Tell which environment variables are secret, and keep their values out of what is stored or shown."""

from __future__ import annotations

import functools
import os
import re
from typing import Mapping
from urllib.parse import unquote

from ..errors import UserError

MASK = "****"
# A shorter one could as well be a word in a path. It is hidden only inside its URL.
_LEAST_LENGTH = 12
_SECRET_NAME = re.compile(
    r"(?:^|_)(?<!EOS_)(?<!BOS_)(?<!PAD_)(?<!UNK_)(?:TOKEN|SECRET|PASS(?:WORD|WD|PHRASE)?|PAT|(?:API|ACCESS)_?KEY)"
    r"(?:_|$)(?!FILE|PATH|DIR|URL|NAME|TYPE)"
)
_RANDOM_KEY = re.compile(r"_KEY=\S*[A-Z0-9]{20}", re.IGNORECASE)  # many another ..._KEY is only a label
_URL_PASSWORD = re.compile(r"://(?:[^/\s:@]*:)?([^/\s]+)@")
_URL_TOKEN = re.compile(r"(?i)[?&](?:\w*token|\w*key|sig|signature)=([^&\s]+)")
STAND_IN = re.compile(r"\{secret:(\w+)\}")


def secret_variables() -> dict[str, str]:
    """Those named as secrets are, and those that hold a URL with a password."""
    return {name: value for name, value in os.environ.items() if _secrets_in(name, value)}


def _secrets_in(name: str, value: str) -> list[str]:
    in_urls = [*_URL_PASSWORD.findall(value), *_URL_TOKEN.findall(value)] if "://" in value else []
    is_named = _SECRET_NAME.search(name.upper()) or _RANDOM_KEY.search(f"{name}={value}")
    is_secret = is_named and len(value) >= _LEAST_LENGTH and not os.path.exists(value)
    return [*in_urls, *map(unquote, in_urls), *([value.strip()] if is_secret else [])]


@functools.lru_cache(maxsize=None)
def _secret_values() -> list[str]:
    values = {one for name, value in os.environ.items() for one in _secrets_in(name, value)}
    return sorted((one for one in values if len(one) >= _LEAST_LENGTH), key=len, reverse=True)


def hide_secrets(text: str) -> str:
    """Without those of the environment that this process started with."""
    for value in _secret_values():
        text = text.replace(value, MASK)
    return text


def with_stand_ins(words: list[str]) -> list[str]:
    """For storing a command in which the user's shell has expanded $HF_TOKEN or the like."""
    for name, value in sorted(secret_variables().items(), key=lambda pair: -len(pair[1])):
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            words = [word.replace(value, f"{{secret:{name}}}") for word in words]
    return words


def without_stand_ins(words: list[str], variables: Mapping[str, str]) -> list[str]:
    try:
        return [STAND_IN.sub(lambda found: variables[found[1]], word) for word in words]
    except KeyError as error:
        raise UserError(f"The command needs {error.args[0]}, which is secret and so was not stored. Set it.") from None
