from freshrank.core.serving import outdating
from freshrank.core.serving.outdating import MATURE, Outdated, Outdating


def raises(rule, learned):
    """What had been learned at each raise, with one version for each count."""
    versions = enumerate(learned, rule.last.below + 1)
    return [count for version, count in versions if rule.note(version, count).below == version]


def test_live_learning_outdates_lists_as_it_doubles_until_it_is_mature():
    rule = Outdating(Outdated())
    rule.caught_up = True
    assert raises(rule, [0, 0, 3, 5, 6, 11, 13, MATURE, 9 * MATURE]) == [3, 6, 13, MATURE]


def test_a_backlog_outdates_lists_at_its_start_and_its_end_or_after_a_long_while(monkeypatch):
    rule = Outdating(Outdated())
    assert raises(rule, [10, 100, 1000]) == [10]
    rule.caught_up = True
    assert raises(rule, [1000, 1000]) == [1000]
    rule.caught_up = False
    monkeypatch.setattr(outdating, "_PATIENCE_S", -1)
    assert raises(rule, [1999, 2000]) == [2000]


def test_an_upgrade_and_a_rollback_outdate_lists_once_and_a_restart_does_not():
    rule = Outdating(Outdated())
    assert raises(rule, [2 * MATURE, 2 * MATURE]) == [2 * MATURE]
    rule = Outdating(rule.last)
    assert raises(rule, [2 * MATURE]) == []
    rule.force()
    assert raises(rule, [MATURE, MATURE]) == [MATURE]


def test_lists_from_a_restart_at_the_untrained_checkpoint_are_outdated_too():
    assert raises(Outdating(Outdated(5, 700)), [0, 700]) == [700]
