"""Settings, from flags, then `FRESHRANK_*` variables, then `freshrank.toml`."""

import ipaddress
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, SecretStr, ValidationError, model_validator
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
    TomlConfigSettingsSource,
)

from freshrank.errors import FreshrankError
from freshrank.models.options import DeepOptions, DeviceName, DfnOptions, ModelName, WideOptions
from freshrank.models.unirec.options import UniRecOptions
from freshrank.security import Security

Role = Literal["all", "worker", "trainer"]

_UNIT_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_LONGEST_MS = 3650 * _UNIT_MS["d"]


class Duration(int):
    """Milliseconds, written by people as `250ms`, `10s`, `5m`, `1h` or `2d`."""

    @classmethod
    def parse(cls, text: object) -> "Duration":
        if isinstance(text, Duration):
            return text
        if text in (0, "0"):
            return cls(0)
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d)", str(text).strip())
        if not match:
            raise ValueError(f"{text!r} is not a duration; write it like 250ms, 10s, 5m, 1h or 2d")
        ms = float(match[1]) * _UNIT_MS[match[2]]
        if ms > _LONGEST_MS:
            raise ValueError(f"{text!r} is longer than ten years")
        return cls(round(ms))

    @property
    def seconds(self) -> float:
        return self / 1000

    def __str__(self) -> str:
        unit = next(unit for unit, ms in reversed(_UNIT_MS.items()) if self % ms == 0)
        return f"{self // _UNIT_MS[unit]}{unit}" if self else "0s"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _token(text: object) -> object:
    """A file's last newline is no part of a token, and an empty variable is no token."""
    if not isinstance(text, str):
        return text
    if not re.fullmatch(r"[!-~]*", text.strip()):
        raise ValueError("must be printable ASCII without spaces; try `openssl rand -hex 32`")
    return text.strip() or None


Span = Annotated[Duration, BeforeValidator(Duration.parse)]
Count = Annotated[int, Field(gt=0)]
Share = Annotated[float, Field(gt=0, lt=1)]


class Settings(BaseSettings):
    """Every setting; `docs/configuration.md` explains them."""

    model_config = SettingsConfigDict(
        env_prefix="FRESHRANK_",
        env_nested_delimiter="__",
        toml_file="freshrank.toml",
        extra="forbid",
        frozen=True,
        arbitrary_types_allowed=True,
        hide_input_in_errors=True,
    )

    kafka: str = "127.0.0.1:9092"
    security: Security = Security()
    prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]*$", max_length=200)] = ""
    partitions: Annotated[int, Field(gt=0, le=4096)] = 8
    role: Role = "all"
    state: Path | None = None
    checkpoints: str | None = None

    window: Span = Duration(60_000)
    horizon: Span = Duration(3_600_000)
    settle: Span = Duration(2000)
    feedback_delay: Span = Duration(10_000)

    model: ModelName = "wide-deep"
    device: DeviceName = "auto"
    threads: Count = 1
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    history: Annotated[int, Field(gt=0, le=50)] = 20
    wide: WideOptions = WideOptions()
    deep: DeepOptions = DeepOptions()
    dfn: DfnOptions = DfnOptions()

    top_k: Annotated[int, Field(gt=0, le=1000)] = 20
    candidates: Count = 100
    list_lifetime: Span = Duration(300_000)
    learned_retrieval: bool = True
    unirec: UniRecOptions = UniRecOptions()
    explore_share: Annotated[float, Field(ge=0, le=1)] = 0.05
    dislike_weight: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 10.0

    uniform_share: Share = 0.6
    frequent_share: Share = 0.3
    frequency_half_life: Count = 100_000
    trending_half_life: Count = 2000
    max_users: Count = 20_000_000
    max_items: Annotated[int, Field(ge=64)] = 1 << 18

    commit_interval: Span = Duration(1000)
    flush_interval: Span = Duration(5000)
    publish_interval: Span = Duration(1000)
    checkpoint_interval: Span = Duration(30_000)
    session_timeout: Span = Duration(10_000)

    http_host: str = "127.0.0.1"
    http_port: Annotated[int, Field(ge=0, le=65535)] = 8080
    http_token: Annotated[SecretStr | None, BeforeValidator(_token)] = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if "@" in self.kafka:
            raise ValueError("kafka must not hold a login, since it is logged; use [security]")
        if self.http_token is None and not is_loopback(self.http_host):
            raise ValueError(
                f"http_host ({self.http_host}) is not a loopback address, so it needs http_token; "
                "set FRESHRANK_HTTP_TOKEN, for example to the output of `openssl rand -hex 32`"
            )
        if self.checkpoints and urlsplit(self.checkpoints).password:
            raise ValueError(
                "checkpoints must not hold a password, since the URL is written to Kafka and to "
                "logs; give credentials through the environment"
            )
        if not 2000 <= self.session_timeout <= 300_000:
            raise ValueError(f"session_timeout ({self.session_timeout}) must be from 2s to 5m")
        if self.commit_interval > self.session_timeout / 2:
            raise ValueError(
                f"commit_interval ({self.commit_interval}) must be at most half of "
                f"session_timeout ({self.session_timeout})"
            )
        if not self.window:
            raise ValueError("window must be at least 1ms")
        if self.horizon < self.window:
            raise ValueError(
                f"horizon ({self.horizon}) is shorter than window ({self.window}); raise horizon"
            )
        if self.candidates < self.top_k:
            raise ValueError(
                f"candidates ({self.candidates}) is below top_k ({self.top_k}); raise candidates"
            )
        return self

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, env_settings, TomlConfigSettingsSource(settings_cls)


def load_settings(**flags: Any) -> Settings:
    """Read the settings; a flag that is None was not given."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise FreshrankError(f"freshrank.toml is not valid TOML: {error}") from error
    except SettingsError as error:
        raise FreshrankError(f"bad FRESHRANK_* variable: {error}") from error
    except ValidationError as error:
        problems = "; ".join(
            f"{'.'.join(map(str, problem['loc']))}: ".removeprefix(": ")
            + problem["msg"].removeprefix("Value error, ")
            for problem in error.errors()
        )
        raise FreshrankError(f"bad setting: {problems}") from error
