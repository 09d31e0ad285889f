"""The `[security]` settings: how Kafka connections are encrypted and authenticated."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, SecretStr, model_validator

Protocol = Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"]
Mechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]

_FOR_TLS = ("ca_file", "cert_file", "key_file", "key_password")
_FOR_SASL = ("mechanism", "username", "password", "password_file")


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
    """The SASL mechanism: `PLAIN`, `SCRAM-SHA-256` or `SCRAM-SHA-512`."""
    username: str | None = None
    """The SASL user."""
    password: SecretStr | None = None
    """The user's password. Prefer `FRESHRANK_SECURITY__PASSWORD` or `password_file`."""
    password_file: Path | None = None
    """A file that holds the password, such as a mounted secret."""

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
        needed = {
            "mechanism (PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512)": self.mechanism,
            "username": self.username,
            "password or password_file": self.password or self.password_file,
        }
        if self.uses_sasl and (missing := [name for name in needed if not needed[name]]):
            raise ValueError(f"SASL also needs {' and '.join(missing)}")
        return self
