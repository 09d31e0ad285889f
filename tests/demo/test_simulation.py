import pickle
from collections import Counter
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from freshrank.demo.simulation import Activity, Feed
from freshrank.demo.worlds import WORLDS
from freshrank.errors import FreshrankError

SMALL = replace(WORLDS["news"], users=300, items=200, visitors=100)
STILL = replace(SMALL, users=100, turnover=0, drift=0, staying=1)  # the same visitors and moods


def play(feed, rounds, served=()):
    return [
        feed.round(n * feed.world.round_ms, [served] * feed.world.visitors) for n in range(rounds)
    ]


def messages(feed, rounds, served=()):
    return [activity for activity, _ in play(feed, rounds, served)]


def logits(feed):
    return -np.log(1 / feed.click_chances() - 1)


def test_the_seed_decides_everything():
    assert Feed(SMALL, 1).catalogue() == Feed(SMALL, 1).catalogue()
    assert Feed(SMALL, 1).profiles() == Feed(SMALL, 1).profiles()
    first, again, other = (messages(Feed(SMALL, seed), 3) for seed in (1, 1, 2))
    assert first == again != other


def test_who_visits_and_what_is_published_do_not_depend_on_the_lists():
    one, other = Feed(SMALL), Feed(SMALL)
    assert messages(one, 5) != messages(other, 5, other.items[-10:])
    assert (one.visitors, one.catalogue()) == (other.visitors, other.catalogue())


def test_feedback_names_its_impression_follows_it_in_time_and_survives_the_wire():
    rounds = messages(Feed(replace(SMALL, reaction_ms=50)), 2)
    for activity in rounds:
        assert msgspec.json.decode(msgspec.json.encode(activity), type=Activity) == activity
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
    feed = Feed(replace(STILL, users=1, visitors=1, items=12))
    live = feed.items
    assert messages(feed, 1, live)[0].impressions[0].items == live[:10]
    filled = messages(feed, 1, [live[5], "gone", live[5], live[2]])[0].impressions[0]
    assert filled.items[:2] == [live[5], live[2]]
    assert len(set(filled.items) & set(live)) == 10


def test_reactions_follow_the_truth_and_fall_with_position():
    feed, clicks, hated = Feed(replace(SMALL, base=-2)), np.zeros(10), []
    played = play(feed, 40)
    for activity, _ in played:
        shown = {seen.id: seen.items for seen in activity.impressions}
        np.add.at(clicks, [shown[one.impression].index(one.item) for one in activity.clicks], 1)
        hated += [feed.topic_of(d.item) in feed.disliked_topics(d.user) for d in activity.dislikes]
    assert clicks == pytest.approx(sum(truth.click.sum(0) for _, truth in played), rel=0.15)
    assert clicks[0] > 1.5 * clicks[3] > 1.5 * 1.2 * clicks[9]
    assert len(hated) == pytest.approx(sum(truth.dislike.sum() for _, truth in played), rel=0.15)
    assert 0.8 < np.mean(hated) < 1


def test_an_item_loses_appeal_when_passed_over_and_all_of_it_with_a_reaction():
    feed = Feed(replace(STILL, base=-1))
    before, page = feed.click_chances(), feed.items[:10]
    ((activity, first),) = play(feed, 1, page)
    kept = np.ones(before.shape)
    kept[:, :10] = STILL.fatigue
    for one in activity.clicks + activity.dislikes:
        kept[feed.visitors.index(one.user), page.index(one.item)] = 0
    np.testing.assert_allclose(feed.click_chances(), kept * before, rtol=1e-6)
    assert not kept.all()
    assert not first.is_repeat.any() and play(feed, 1, page)[0][1].is_repeat.all()


def test_activity_is_uneven_and_a_session_keeps_its_mood():
    feed = Feed(replace(SMALL, users=2000, taste=0, quality=0, ageing=0, fatigue=1, turnover=0))
    pages, rounds = Counter(), []
    for _ in range(30):
        best = feed.click_chances().argmax(1)
        moods = [feed.topic_of(feed.items[slot]) for slot in best]
        rounds.append(set(zip(feed.visitors, moods, strict=True)))
        pages.update(feed.visitors)
        play(feed, 1)
    assert np.mean([len(rounds[n] & rounds[n + 1]) for n in range(29)]) == pytest.approx(60, abs=4)
    assert len(rounds[0] & rounds[-1]) < 3
    assert pages["user-000"] > 10 * sum(pages.values()) / 2000


def test_attributes_and_profiles_tell_as_much_as_the_world_says():
    video = Feed(WORLDS["video"].scaled(0.1))
    assert not video.profiles() and not any(one.attributes for one in video.catalogue())
    feed = Feed(replace(STILL, items=1000, tagged=0.5, profiled=0.5, mood=0, quality=0, ageing=0))
    is_true = [one.attributes["topic"] == feed.topic_of(one.item) for one in feed.catalogue()]
    assert np.mean(is_true) == pytest.approx(0.5 + 0.5 / 16, abs=0.05)

    age_of = {profile.user: profile.attributes["age"] for profile in feed.profiles()}
    ages, alike = np.array([age_of[user] for user in feed.visitors]), np.corrcoef(logits(feed))
    assert alike[ages == ages[:, None]].mean() > alike[ages != ages[:, None]].mean() + 0.3
    assert logits(feed).std() == pytest.approx(STILL.taste, rel=0.2)


def test_tastes_drift_slowly_and_items_age():
    def change(rounds, **rules):
        feed = Feed(replace(STILL, users=10, visitors=10, slate=1, fatigue=1, hatred=0, **rules))
        before = logits(feed)[:, 1:]
        play(feed, rounds, feed.items[:1])
        return np.median(np.abs(-np.log(1 / feed.click_chances()[:, 1:] - 1) - before))

    assert change(50, drift=0) < 1e-9
    assert 0 < change(2, drift=0.05) < 0.1 < 0.2 < change(100, drift=0.05)
    oldest, *_, newest = logits(Feed(replace(STILL, taste=0, quality=0, mood=0)))[0]
    assert newest - oldest == pytest.approx(STILL.ageing, rel=0.01)


def test_new_items_replace_the_oldest_and_memory_stays_the_same():
    feed = Feed(replace(SMALL, items=50))
    first, size = [update.item for update in feed.catalogue()], len(pickle.dumps(feed))
    live, removed = set(first), []
    for activity in messages(feed, 40, first):
        assert all(live.issuperset(seen.items) for seen in activity.impressions)
        for update in activity.items:
            if update.removed:
                live.remove(update.item)
                removed.append(update.item)
            else:
                live.add(update.item)
    assert len(removed) > 200 and removed[:50] == first
    assert live == {update.item for update in feed.catalogue()} and len(live) == 50
    assert len(pickle.dumps(feed)) == pytest.approx(size, abs=300)


def test_an_impossible_world_is_refused_by_its_rules():
    with pytest.raises(FreshrankError, match=r"slate must be from 1 to items; fatigue must be"):
        replace(SMALL, items=5, fatigue=2)
    with pytest.raises(FreshrankError, match="visitors must be from 1 to users"):
        replace(SMALL, visitors=301)
