"""How a server runs. Each setting is a flag of `ckptsvc serve`, or else a CKPTSVC_* variable."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from ..errors import UsageError

_PORT = 8000


def _listed(value: Any) -> Any:
    """In an environment variable, a list is separated by commas."""
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _unless_from_kubernetes(port: Any) -> Any:
    """If a Service is named ckptsvc, Kubernetes sets CKPTSVC_PORT=tcp://ADDRESS:PORT in every pod. Ignore that."""
    return _PORT if isinstance(port, str) and port.startswith("tcp://") else port


Texts = Annotated[list[str], NoDecode, BeforeValidator(_listed)]
Secrets = Annotated[list[SecretStr], NoDecode, BeforeValidator(_listed)]
Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="CKPTSVC_", env_ignore_empty=True, frozen=True)

    roots: Texts = []
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535), BeforeValidator(_unless_from_kubernetes)] = _PORT
    data_dir: Text | None = None
    output_root: Text | None = None
    scheduler: Text | None = None
    token: Secrets = []
    read_token: Secrets = []
    allow_unauthenticated: bool = False
    allowed_host: Texts = []
    workers: Count = 2
    max_jobs: Count = 100
    max_downloads: Count = 128
    stall_timeout: Annotated[int, Field(ge=1, le=86400)] = 120

    @field_validator("token", "read_token")
    @classmethod
    def _fit_in_a_header(cls, tokens: list[SecretStr]) -> list[SecretStr]:
        if not all(re.fullmatch(r"[!-+\--~]+", token.get_secret_value()) for token in tokens):
            raise ValueError("a token is printable ASCII without spaces or commas, as from `openssl rand -hex 32`")
        return tokens

    @property
    def has_tokens(self) -> bool:
        return bool(self.token or self.read_token)


def load(flags: dict[str, Any]) -> Settings:
    try:
        settings = Settings(**flags)
    except ValidationError as error:  # its own text would quote the input, which may be a token
        first = error.errors(include_input=False)[0]
        name, problem = str(first["loc"][0]), first["msg"].removeprefix("Value error, ")
        raise UsageError(f"--{name.replace('_', '-')} (CKPTSVC_{name.upper()}): {problem}.") from None
    if not settings.roots:
        raise UsageError("Name a folder to serve, as ROOT or in CKPTSVC_ROOTS.")
    return settings
