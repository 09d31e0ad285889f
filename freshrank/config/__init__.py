"""Settings, from flags, then `FRESHRANK_*` variables, then `freshrank.toml`."""

import ipaddress
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from freshrank.config.arms import Arm, check_arms
from freshrank.config.attributes import AttributeTypes
from freshrank.config.candidates import MANY_CANDIDATES, SourceOptions, check_sources
from freshrank.config.durations import Duration as Duration
from freshrank.config.durations import Span
from freshrank.config.feedback import FeedbackKind, check_kinds, check_objective
from freshrank.config.lists import Rules, Surface, check_rules, check_surfaces, resolved
from freshrank.config.logs import LogOptions
from freshrank.config.mapping import Mapping
from freshrank.config.mapping.from_log import from_log
from freshrank.config.mapping.from_sources import check_topics, from_sources
from freshrank.config.mapping.paths import several
from freshrank.config.models import DeepOptions, DeviceName, DfnOptions, WideOptions, model_name
from freshrank.config.presets import DEFAULT_MODEL, Preset, with_preset
from freshrank.config.reading import Variables, explain, read_file
from freshrank.config.security import Security
from freshrank.config.sources import Registry, Sources
from freshrank.config.unirec import UniRecOptions
from freshrank.errors import FreshrankError
from freshrank.schema.assignment import CONTROL_ARM
from freshrank.schema.declared import Declared
from freshrank.schema.heads import Heads, heads_with

Role = Literal["all", "worker", "trainer"]
Compression = Literal["none", "gzip", "snappy", "lz4", "zstd"]

# A keyword for one of these replaces the file's table. Other sections are merged key by key.
GIVEN_WHOLE = {"arms", "attributes", "candidate_sources", "feedback", "objective", "surfaces"}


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


def _origin(text: object) -> object:
    if text and not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?/?", str(text)):
        raise ValueError("must be like http://HOST:PORT, with no login and no path")
    return str(text).removesuffix("/") if text else None


def _own_address(host: str) -> str:
    with suppress(ValueError):
        if not ipaddress.ip_address(host).is_unspecified:
            return host
        host = ""
    if not re.fullmatch(r"(?![\d.]+$)[\w.-]+", host):
        raise ValueError("must be one name or address that the other trainers reach, with no port")
    return host


Count = Annotated[int, Field(gt=0)]
Share = Annotated[float, Field(gt=0, lt=1)]


class Settings(BaseSettings):
    """Every setting. `freshrank init` prints their docstrings; docs/configuration.md lists them."""

    model_config = SettingsConfigDict(
        extra="forbid",
        frozen=True,
        arbitrary_types_allowed=True,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    kafka: str = "127.0.0.1:9092"
    """The brokers to connect to first, as `HOST:PORT`, separated by commas."""
    security: Security = Security()
    """TLS and SASL for every connection to Kafka; see docs/security.md."""
    prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]*$", max_length=200)] = ""
    """Begins the name of every topic, group and transactional id, with a `-` after it unless it
    ends in `-`, `.` or `_`."""
    partitions: Annotated[int, Field(gt=0, le=4096)] = 8
    """Of the topics that freshrank creates, and so the most workers that can share the load. If the
    topics keyed by user exist already and have one count, it is used."""
    compression: Compression | None = None
    """The codec for all that freshrank writes: `none`, `gzip`, `snappy`, `lz4` or `zstd`. Unset,
    lists and the client's events are not compressed, and the rest is `lz4`."""
    role: Role = "all"
    """What `run` does: `all`, `worker` or `trainer`."""
    state: Path | None = None
    """The folder for the state of one `run` process, which requires it."""
    checkpoints: str | None = None
    """A folder or fsspec URL for the trainer's checkpoints. Standby trainers must share it. Unset,
    they go under `state`."""
    trainers: Annotated[int, Field(gt=0, le=8)] = 1
    """How many trainer processes share the work on the one model, up to 8. Further ones stand by;
    see docs/trainers.md."""
    unirec_apart: bool = False
    """Whether one of the `trainers` learns UniRec and nothing else. Otherwise that one also takes
    as many partitions as it has time for."""
    trainer_host: Annotated[str, AfterValidator(_own_address)] = "127.0.0.1"
    """The name or address of this machine at which trainers reach each other. They have no
    authentication, so set it only on a network that is fenced off."""
    sources: Sources = Sources()
    """Topics to read as they are, with their own names and fields; see docs/connecting.md."""
    registry: Registry = Registry()
    """The schema registry, for sources in Avro or Protobuf; see docs/registry.md."""

    feedback: dict[str, FeedbackKind] = {}
    """Kinds of feedback beside clicks and dislikes, each a table such as `[feedback.like]`; see
    docs/feedback.md."""
    objective: dict[str, Annotated[float, Field(allow_inf_nan=False)]] = {}
    """A weight for each kind of feedback: `score` is the sum of weight times prediction. Without
    it, `score` weighs clicks against dislikes by `dislike_weight`."""
    attributes: AttributeTypes = {}
    """The attributes that hold text or an embedding, as `title = "text"` or `emb = "vector"`; see
    docs/attributes.md."""
    window: Span = Duration(60_000)
    """How long an impression waits for feedback before it is learned."""
    horizon: Span = Duration(3_600_000)
    """How long late feedback still corrects what was learned, and a resend is recognised. At least
    `window`."""
    settle: Span = Duration(2000)
    """How long a quiet topic holds back the others' events, in case it gets older ones. It delays
    learning, never scoring. Unless it is set, live events wait only 200ms."""
    feedback_delay: Span = Duration(10_000)
    """In `replay` and `send`, how long after a flat log's row its feedback happens."""
    log: LogOptions = LogOptions()
    """How `replay` and `send` find each field in a file; see docs/logs.md."""

    preset: Preset = "cpu"
    """The models' sizes: `cpu`, or `paper` for those in the DFN and UniRec papers. Explicit
    settings win over it."""
    model: Annotated[str, BeforeValidator(model_name)] = DEFAULT_MODEL
    """The ranker: `ftrl`, `wide-deep`, `dfn`, or one of your own as `package.module:Class`; see
    docs/extending.md."""
    device: DeviceName = "auto"
    """Where the trainer runs torch: `auto`, `cpu` or `cuda`. Workers score on the CPU."""
    threads: Count = 1
    """The CPU threads that torch may use."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights, the sampling and the exploration."""
    history: Annotated[int, Field(gt=0, le=50)] = 20
    """The length of each of a user's click, dislike and unclick sequences. At most 50."""
    wide: WideOptions = WideOptions()
    """The FTRL part of every ranker; see docs/ranking.md."""
    deep: DeepOptions = DeepOptions()
    """The neural part of `wide-deep` and `dfn`; see docs/ranking.md."""
    dfn: DfnOptions = DfnOptions()
    """The feedback module of `dfn`; see docs/ranking.md."""

    arms: dict[str, Arm] = {}
    """Other models, objectives or rules to try, each a table such as `[arms.b]` with its `share` of
    the users; see docs/arms.md."""

    top_k: Annotated[int, Field(gt=0, le=1000)] = 20
    """The items in each published list. At most 1,000."""
    lists: Rules = Rules()
    """The rules of the default surface's lists; see docs/rules.md."""
    surfaces: dict[str, Surface] = {}
    """Further places where lists are shown, each a table such as `[surfaces.related]` with its own
    rules, context and objective; see docs/rules.md."""
    candidates: Count | None = None
    """The items retrieved for the ranker to choose a list from. At least `top_k`. Unset, it is 32
    or 100, by how well the sources can foresee the ranker; see docs/retrieval.md."""
    candidate_sources: dict[str, SourceOptions] = {}
    """Your own sources of candidates, each a table such as `[candidate_sources.picks]`; see
    docs/extending.md."""
    list_lifetime: Span = Duration(180_000)
    """An idle user's published list is made anew after this long, and after 4, 9, 16 times as long
    and so on, if the model or the catalogue has changed."""
    list_refresh_rate: Annotated[float, Field(ge=0, le=1e6)] = 50.0
    """The most lists a second that a worker makes anew for idle users, the most recently active
    first. With 0, it makes none."""
    lists_when_behind: Count = 250
    """The lists a second that a worker publishes while it drains a backlog, as long as they take
    no more than two thirds of its time."""
    learned_retrieval: bool = True
    """Whether UniRec is trained and adds its candidates to the co-clicked, trending and new
    items."""
    unirec: UniRecOptions = UniRecOptions()
    """The retrieval model; see docs/retrieval.md."""
    explore_share: Annotated[float, Field(ge=0, le=1)] = 0.01
    """The chance that a position in a list goes to a random item, which is published with its
    propensity. At 0, nothing is explored, by `optimism` either."""
    optimism: Annotated[float, Field(ge=0, le=10)] = 0.6
    """A list is ordered as if each item's log-odds of a click were higher by so many of their
    standard deviations. So items get tried for as long as they might be good."""
    dislike_weight: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 10.0
    """How many unclicks a dislike counts for in `score`. At least 1."""

    uniform_share: Share = 0.6
    """The share of users classed as uniform: those whose gaps between clicks vary least."""
    frequent_share: Share = 0.3
    """The share of clicked items classed as high-frequency."""
    frequency_half_life: Count = 100_000
    """After this many clicks, on any items, a click counts half towards its item's frequency."""
    trending_half_life: Count = 2000
    """The same for an item's trend, which picks the trending candidates."""
    max_users: Count = 20_000_000
    """The users whose state is kept, over all partitions. Past it, the idlest are erased."""
    user_cache_mb: Count = 1024
    """The memory, over all partitions, for the records of recent users. The others are read from
    RocksDB when they return."""
    max_items: Annotated[int, Field(ge=64)] = 1 << 18
    """The items that the trainer tracks and can retrieve. When it is full, a new item displaces a
    rarely clicked one."""
    max_catalogue: Count = 2_000_000
    """The items whose attributes every process holds. Past it, the first that was added goes."""

    commit_interval: Span = Duration(1000)
    """How often a worker commits its state and examples to Kafka. At most half of
    `session_timeout`."""
    flush_interval: Span = Duration(5000)
    """How long the trainer lets examples wait for a full minibatch."""
    publish_interval: Span = Duration(750)
    """The least time between two versions of the model. It stretches if they take over a fifth of
    the trainer's time."""
    checkpoint_interval: Span = Duration(30_000)
    """How often the trainer saves a checkpoint while it learns. It stretches in the same way."""
    session_timeout: Span = Duration(10_000)
    """How long a process may be silent before its work moves to another. From `2s` to `5m`."""

    http_host: str = "127.0.0.1"
    """The address that `run` serves HTTP on. Any but loopback requires `http_token`."""
    http_port: Annotated[int, Field(ge=0, le=65535)] = 8080
    """Its port. If this is not set and 8080 is taken, a free one is used, as it always is with
    0."""
    http_token: Annotated[SecretStr | None, BeforeValidator(_token)] = None
    """The secret that callers send as `Authorization: Bearer TOKEN`. Prefer
    `FRESHRANK_HTTP_TOKEN`."""
    http_advertise: Annotated[str | None, BeforeValidator(_origin)] = None
    """Where other processes reach this one, as `http://HOST:PORT`, if not at the address that it
    logs."""

    @property
    def declared(self) -> Declared:
        """The names of the attributes that hold text, and of those that hold vectors."""
        return Declared.of(self.attributes)

    @property
    def heads(self) -> Heads:
        """Every kind of feedback, in the order of the columns of labels and predictions."""
        return heads_with({name: kind.value for name, kind in self.feedback.items()})

    @property
    def mapping(self) -> Mapping:
        """How the mapped topics are read. `[log]` describes a topic that has no sections."""
        given = self.sources.model_dump(exclude_defaults=True)
        if given.keys() != {"topic"} or self.log == LogOptions() or self.log.format == "sources":
            return from_sources(given, self.heads)
        mapping, topics = from_log(self.log, self.heads), several(given["topic"])
        return mapping._replace(sections=tuple(s._replace(topics=topics) for s in mapping.sections))

    def of_arm(self, name: str) -> "Settings":
        """With that arm's changes, and no arms. The control has none."""
        given = {key: value for key, value in self if key != "arms"}
        for key, change in ({} if name == CONTROL_ARM else self.arms[name].changes).items():
            if key == "surfaces":
                if unknown := sorted(change.keys() - self.surfaces.keys()):
                    raise ValueError(
                        f"arms.{name} changes [surfaces.{unknown[0]}], which is not set"
                    )
                change = {x: vars(own) | change.get(x, {}) for x, own in self.surfaces.items()}
            elif isinstance(change, dict) and key not in GIVEN_WHOLE:
                change = vars(given[key]) | change
            given[key] = change
        try:
            return Settings.model_construct(**dict(Exact(**given)))
        except ValidationError as error:
            raise ValueError(f"arms.{name}: {explain(Settings, error)}") from None

    @property
    def all_surfaces(self) -> dict[str, Surface]:
        """By name, the default first. Each has the `top_k` and `objective` that apply to it."""
        return resolved(self.lists, self.surfaces, self.top_k, self.objective)

    @property
    def published_surfaces(self) -> list[str]:
        """The names of those whose lists go to a topic, the default first."""
        return [name for name, surface in self.all_surfaces.items() if surface.publish]

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        return with_preset(given)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if "@" in self.kafka:
            raise ValueError("kafka must not hold a login, since it is logged; use [security]")
        if self.http_token is None and not is_loopback(self.http_host):
            raise ValueError(
                f"http_host ({self.http_host}) is not a loopback address, so it needs http_token; "
                "set FRESHRANK_HTTP_TOKEN, for example to the output of `openssl rand -hex 32`"
            )
        if re.search(r"://[^/]*:[^/]*@|\?", self.checkpoints or ""):
            raise ValueError(
                "checkpoints must not hold a password or a query, since the URL is written to "
                "Kafka and to logs; give credentials through the environment"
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
        if self.candidates and self.candidates < self.top_k:
            raise ValueError(
                f"candidates ({self.candidates}) is below top_k ({self.top_k}); raise candidates"
            )
        check_kinds(self.feedback, self.top_k)
        check_sources(self.candidate_sources, self.candidates or MANY_CANDIDATES)
        check_objective(self.objective, self.heads, type(self).model_fields)
        check_rules(self.lists, self.surfaces, self.declared)
        check_surfaces(
            self.surfaces, self.feedback, self.heads, self.declared, type(self).model_fields
        )
        check_arms(self.arms)
        for name in self.arms:
            self.of_arm(name)
        self.log.check_names(self.heads)
        self.sources.check_kinds(self.heads)
        if self.sources != Sources() and not self.mapping.sections:
            raise ValueError("sources: add a section such as [sources.impressions], or a preset")
        if not self.mapping.columns:  # as only `[log]` gives, whose sections cannot clash
            check_topics(self.mapping)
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
        replaced = GIVEN_WHOLE & init_settings().keys()
        others = [
            {name: value for name, value in source.items() if name not in replaced}
            for source in (Variables(cls)(), read_file())
        ]
        if isinstance(rules := init_settings().get("lists"), dict) and "max_per" in rules:
            for values in others:  # or the two tables of limits would be merged
                if isinstance(values.get("lists"), dict):
                    values["lists"].pop("max_per", None)
        return init_settings, *(InitSettingsSource(cls, values) for values in others)


class Exact(Settings):
    """Settings that no file and no variable adds to."""

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)


def load_settings(**flags: Any) -> Settings:
    """Read the settings; a flag that is None was not given."""
    return validated(Settings, {name: value for name, value in flags.items() if value is not None})


def validated(kind: type[Settings], given: dict[str, Any]) -> Settings:
    try:
        return kind(**given)
    except SettingsError as error:
        raise FreshrankError(f"bad FRESHRANK_* variable: {error}") from None
    except ValidationError as error:
        raise FreshrankError(f"bad setting: {explain(Settings, error)}") from None
