import msgspec
import pytest

from freshrank.errors import InvalidEventError
from freshrank.messages import Impression, ScoredItem
from freshrank.schema.calls import EventCalls
from freshrank.schema.declared import UNDECLARED

LISTED = [ScoredItem("a", 0.4, 0.4, 0.0), ScoredItem("c", 0.1, 0.1, 0.0, True, 0.25)]


class Outbox(EventCalls):
    def _accept(self, topic, message, encoded):
        self.sent = msgspec.json.decode(encoded)

    def _declared(self, values):
        return UNDECLARED


def test_a_published_entry_is_sent_back_with_its_propensity_alone():
    outbox, explored = Outbox(), {"item": "c", "propensity": 0.25}
    outbox.impression("ann", LISTED)
    assert outbox.sent["items"] == ["a", explored]
    outbox.impression("ann", msgspec.to_builtins(LISTED))  # as an HTTP answer has them
    assert outbox.sent["items"] == [{"item": "a"}, explored]
    outbox.impression("ann", LISTED[1], position=3)
    assert outbox.sent == {"user": "ann", "items": [explored], "position": 3}
    outbox.send("impressions", Impression("ann", item="c", propensity=1.0))
    assert outbox.sent["propensity"] == 1


@pytest.mark.parametrize("chance", [0, -0.1, 1.5, float("nan")])
def test_a_propensity_that_is_no_chance_is_refused(chance):
    with pytest.raises(InvalidEventError, match="propensity of 'c' must be above 0"):
        Outbox().impression("ann", ["a", {"item": "c", "propensity": chance}])
    with pytest.raises(InvalidEventError, match="propensity of 'c' must be above 0"):
        Outbox().send("impressions", Impression("ann", item="c", propensity=chance))


def test_one_propensity_for_a_whole_list_is_refused():
    with pytest.raises(InvalidEventError, match="give each entry its own"):
        Outbox().send("impressions", Impression("ann", ["a", "b"], propensity=0.5))
