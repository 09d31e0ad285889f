"""The closed loop through the real broker. The world is simulated."""

from dataclasses import replace

from benchmarks.closed_loop import OverHttp
from freshrank.demo.loop import demo_world, play
from freshrank.demo.over_kafka import OverKafka
from freshrank.demo.simulation import Feed


def test_the_default_list_is_served_and_lists_by_topic_and_by_request_are_gauged(deployment):
    deployment.start()
    world = replace(demo_world(visitors=20), base=-1)
    feed, waiting = Feed(world), OverKafka(deployment.client)
    next(play(feed, waiting, 1))
    deployment.wait_for(lambda: all(waiting.lists(["a stranger"])))

    def gauged_after(policy, clicks):
        rounds = play(feed, policy, 1000)
        return deployment.wait_for(
            lambda: next(rounds) and (now := deployment.status()).served_clicks > clicks and now
        )

    by_topic = gauged_after(waiting, 10)
    assert by_topic.served_calibration > 0
    asking = OverHttp(deployment.client, deployment.url())
    gauged_after(asking, by_topic.served_clicks + 10)
    for policy in waiting, asking:
        policy.close()
    assert "p_click as served over observed" in deployment.command("status").stdout
