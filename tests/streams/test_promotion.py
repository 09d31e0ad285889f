from tests import promotion


def test_a_live_deployment_changes_its_model_by_promotion_through_kills(deployment):
    outcome = promotion.run(deployment, 4500)
    assert min(outcome.impressions.values()) > 1000
