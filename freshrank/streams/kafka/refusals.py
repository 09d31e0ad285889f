"""Which of Kafka's errors no retry can mend, and what to tell the operator of each."""

import logging

from aiokafka import errors

from freshrank.config import Settings
from freshrank.errors import FreshrankError

_RIGHTS = "check this login's rights against docs/security.md"
_SIZES = "check the topics' settings against docs/topics.md"
_REMEDIES = {
    errors.TopicAuthorizationFailedError: _RIGHTS,
    errors.GroupAuthorizationFailedError: _RIGHTS,
    errors.ClusterAuthorizationFailedError: _RIGHTS,
    errors.TransactionalIdAuthorizationFailed: _RIGHTS,
    errors.MessageSizeTooLargeError: _SIZES,
    errors.RecordListTooLargeError: _SIZES,
    errors.InvalidTransactionTimeout: "raise the brokers' transaction.max.timeout.ms",
    errors.InconsistentGroupProtocolError: "another program uses it; choose another --prefix",
}
_log = logging.getLogger(__name__)


def raise_if_final(trouble: Exception, asked: str = "what freshrank needs") -> None:
    """Trying again would only meet the same answer."""
    if remedy := _REMEDIES.get(type(trouble)):
        raise FreshrankError(f"Kafka refuses {asked} ({trouble}); {remedy}") from trouble


def explain_group_trouble(trouble: errors.KafkaError, group: str, settings: Settings) -> None:
    """Raise if the member can never join. Otherwise it tries again."""
    asked = f"a place in the consumer group {group}"
    if isinstance(trouble, errors.InvalidSessionTimeoutError):
        raise FreshrankError(
            f"Kafka refuses {asked} with session_timeout {settings.session_timeout}; set it within "
            "the brokers' group.min.session.timeout.ms (6s by default) and "
            "group.max.session.timeout.ms"
        ) from trouble
    raise_if_final(trouble, asked)
    _log.warning("Asking again for %s after trouble: %r", asked, trouble)
