"""The `[security]` settings: how Kafka connections are encrypted and authenticated."""

from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, SecretStr, model_validator

Protocol = Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"]
Mechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"]

_FOR_TLS = ("ca_file", "cert_file", "key_file", "key_password")
_FOR_LOGIN = ("username", "password", "password_file")
_FOR_OAUTH = ("token_url", "scope", "token_provider", "extensions")
_FOR_SASL = ("mechanism", *_FOR_LOGIN, *_FOR_OAUTH)
_PAIR = r"[A-Za-z]+=[ -+\--~]+"  # the value is printable, and holds no comma


class Security(BaseModel):
    """TLS and SASL for every connection to Kafka."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, hide_input_in_errors=True, use_attribute_docstrings=True
    )

    protocol: Protocol | None = None
    """Kafka's `security.protocol`. Unset, it is `SASL_SSL` with a login, `SSL` with only a CA or a
    client certificate, and otherwise `PLAINTEXT`."""
    ca_file: Path | None = None
    """The CAs to trust, as PEM. Unset, the system's are trusted."""
    cert_file: Path | None = None
    """A client certificate, as PEM."""
    key_file: Path | None = None
    """The client certificate's key, as PEM, if it is not in `cert_file`."""
    key_password: SecretStr | None = None
    """The key's password, if it is encrypted."""
    mechanism: Mechanism | None = None
    """The SASL mechanism: `PLAIN`, `SCRAM-SHA-256`, `SCRAM-SHA-512` or `OAUTHBEARER`."""
    username: str | None = None
    """The SASL user, or the OAuth client's id."""
    password: SecretStr | None = None
    """The user's password, or the OAuth client's secret. Prefer `FRESHRANK_SECURITY__PASSWORD` or
    `password_file`."""
    password_file: Path | None = None
    """A file that holds the password, such as a mounted secret."""
    token_url: str | None = None
    """For `OAUTHBEARER`, the endpoint that gives tokens for the client's id and secret."""
    scope: str | None = None
    """The scope to ask `token_url` for."""
    token_provider: Annotated[str, Field(pattern=r"^\w+(\.\w+)*:\w+(\.\w+)*$")] | None = None
    """In place of `token_url`, a function that returns a token, as `module:function`."""
    extensions: Annotated[str, Field(pattern=f"^{_PAIR}(,{_PAIR})*$")] | None = None
    """SASL extensions to send with the token, as `name=value,name=value`."""

    @property
    def chosen_protocol(self) -> Protocol:
        """Never `SASL_PLAINTEXT`, unless it was named."""
        if self.protocol:
            return self.protocol
        if self._given(_FOR_SASL):
            return "SASL_SSL"
        return "SSL" if self._given(_FOR_TLS) else "PLAINTEXT"

    @property
    def uses_tls(self) -> bool:
        return self.chosen_protocol.endswith("SSL")

    @property
    def uses_sasl(self) -> bool:
        return self.chosen_protocol.startswith("SASL")

    def _given(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for used, names in ((self.uses_tls, _FOR_TLS), (self.uses_sasl, _FOR_SASL)):
            if not used and (unused := self._given(names)):
                raise ValueError(
                    f"protocol {self.protocol} would ignore {', '.join(unused)}; leave protocol "
                    "out, and it follows from the other settings"
                )
        if not self.cert_file and (self.key_file or self.key_password):
            raise ValueError("a client key needs its certificate; set cert_file")
        if self.password and self.password_file:
            raise ValueError("set password or password_file, not both")
        self._check_oauth()
        needed = {
            "mechanism (PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER)": self.mechanism,
            "username": self.username,
            "password or password_file": self.password or self.password_file,
        }
        missing = [name for name in needed if not needed[name]]
        if self.uses_sasl and missing and not self.token_provider:
            raise ValueError(f"SASL also needs {' and '.join(missing)}")
        return self

    def _check_oauth(self) -> None:
        if self.mechanism != "OAUTHBEARER":
            if unused := self._given(_FOR_OAUTH):
                raise ValueError(f'{unused[0]} needs mechanism = "OAUTHBEARER"')
        elif self.token_provider:
            if unused := self._given((*_FOR_LOGIN, "token_url", "scope")):
                raise ValueError(f"token_provider would ignore {', '.join(unused)}")
        elif not self.token_url:
            raise ValueError("OAUTHBEARER needs token_url or token_provider")
        else:
            url = urlsplit(self.token_url)
            is_local = url.scheme == "http" and url.hostname in ("127.0.0.1", "::1", "localhost")
            if (
                not url.hostname
                or url.username is not None
                or not (url.scheme == "https" or is_local)
            ):
                raise ValueError("token_url must begin with https://, and hold no login")
