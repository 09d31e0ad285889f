from collections import Counter

import msgspec
import numpy as np
import pytest

from freshrank.demo.simulation import Activity, Feed


def play(feed, rounds, serve=lambda feed: {}, visitors=100):
    return [feed.round(n * 10_000, serve(feed), visitors) for n in range(rounds)]


def rates(rounds):
    shown = sum(len(seen.items) for activity in rounds for seen in activity.impressions)
    return (
        sum(len(activity.clicks) for activity in rounds) / shown,
        sum(len(activity.dislikes) for activity in rounds) / shown,
    )


def oracle(feed):
    chances = {profile.user: feed.click_chances(profile.user) for profile in feed.profiles()}
    return {user: sorted(p, key=p.get, reverse=True)[:15] for user, p in chances.items()}


def test_the_seed_decides_everything():
    assert Feed(1).catalogue() == Feed(1).catalogue()
    assert Feed(1).profiles() == Feed(1).profiles()
    assert play(Feed(1), 3) == play(Feed(1), 3) != play(Feed(2), 3)


def test_messages_survive_the_wire():
    feed = Feed(0, turnover=0.1)
    activity = feed.round(0, {}, 100)
    assert msgspec.json.decode(msgspec.json.encode(activity), type=Activity) == activity
    assert msgspec.json.decode(msgspec.json.encode(feed.profiles()))[17]["user"] == "user-017"


def test_feedback_names_its_impression_and_follows_it_in_time():
    rounds = play(Feed(0, reaction_ms=50), 2)
    for activity in rounds:
        shown = {seen.id: seen for seen in activity.impressions}
        assert len({seen.user for seen in activity.impressions}) == 100
        for events in (activity.impressions, activity.clicks, activity.dislikes):
            times = [event.ts for event in events]
            assert times and times == sorted(times)
        for feedback in activity.clicks + activity.dislikes:
            seen = shown[feedback.impression]
            assert feedback.user == seen.user
            assert feedback.item in seen.items
            assert 0 < feedback.ts - seen.ts <= 50
    ids = [event.id for a in rounds for event in a.impressions + a.clicks + a.dislikes]
    assert len(ids) == len(set(ids))


def test_a_visitor_sees_their_list_and_random_items_fill_it():
    feed = Feed(0, users=1, items=12, turnover=0)
    live = [update.item for update in feed.catalogue()]
    assert feed.round(0, {"user-000": live}, 1).impressions[0].items == live[:10]
    filled = feed.round(1, {"user-000": [live[5], "gone", live[5], live[2]]}, 1).impressions[0]
    assert filled.items[:2] == [live[5], live[2]]
    assert len(set(filled.items) & set(live)) == 10


@pytest.mark.parametrize("seed", range(4))
def test_random_lists_get_the_rates_of_a_plain_feed(seed):
    clicks, dislikes = rates(play(Feed(seed), 20))
    assert 0.08 < clicks < 0.14
    assert 0.04 < dislikes < 0.06


def test_an_oracle_beats_random_lists_on_both_rates():
    random_clicks, random_dislikes = rates(play(Feed(0, users=100), 10))
    clicks, dislikes = rates(play(Feed(0, users=100), 10, oracle))
    assert clicks > 3 * random_clicks
    assert dislikes < random_dislikes / 5


def test_clicks_fall_with_position():
    clicks = Counter()
    for activity in play(Feed(0), 40):
        shown = {seen.id: seen.items for seen in activity.impressions}
        clicks.update(shown[click.impression].index(click.item) for click in activity.clicks)
    assert clicks[0] > 1.2 * clicks[3] > 1.2 * 1.1 * clicks[9]


def test_dislikes_are_mostly_on_one_or_two_topics_for_each_user():
    feed = Feed(0)
    assert {len(feed.disliked_topics(profile.user)) for profile in feed.profiles()} == {1, 2}
    dislikes = [dislike for activity in play(feed, 10) for dislike in activity.dislikes]
    on_topic = [feed.topic_of(d.item) in feed.disliked_topics(d.user) for d in dislikes]
    assert 0.8 < np.mean(on_topic) < 1


def test_a_clicked_item_loses_its_appeal_for_that_user():
    feed = Feed(0, drift=0, turnover=0)
    before = {profile.user: feed.click_chances(profile.user) for profile in feed.profiles()}
    click = feed.round(0, {}, 100).clicks[0]
    assert feed.click_chances(click.user)[click.item] < before[click.user][click.item] / 20


def test_tastes_drift_slowly():
    def change(rounds, **options):
        feed = Feed(0, users=10, items=2000, slate=1, turnover=0, **options)

        def tastes():
            return np.log([list(feed.click_chances(p.user).values()) for p in feed.profiles()])

        before = tastes()
        play(feed, rounds, visitors=10)
        return np.median(np.abs(tastes() - before))

    assert change(200, drift=0) == 0
    assert 0 < change(2) < 0.1 < 0.25 < change(200)


def test_new_items_replace_the_oldest_and_only_live_ones_are_shown():
    feed = Feed(0, items=100, turnover=0.02)
    first = [update.item for update in feed.catalogue()]
    live, removed, shown = set(first), [], set()
    for activity in play(feed, 20, lambda feed: {"user-000": first}):
        for update in activity.items:
            if update.removed:
                live.remove(update.item)
                removed.append(update.item)
            else:
                live.add(update.item)
                assert update.attributes["topic"] == feed.topic_of(update.item)
        for seen in activity.impressions:
            assert live.issuperset(seen.items)
            shown.update(seen.items)
    assert len(removed) > 20
    assert removed == first[: len(removed)]
    assert live == {update.item for update in feed.catalogue()}
    assert len(live) == 100
    assert shown - set(first)


def test_a_round_without_visitors_is_empty():
    assert Feed(0).round(0, {}, 0) == Activity([], [], [], [])


def test_impossible_sizes_are_refused():
    with pytest.raises(ValueError, match="items >= slate"):
        Feed(0, items=5)
    with pytest.raises(ValueError, match="visitors must be from 0 to 300"):
        Feed(0).round(0, {}, 301)
