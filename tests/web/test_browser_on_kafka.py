import re
from contextlib import closing

from kafka import KafkaProducer
from playwright.sync_api import expect

from tests.simulated_log import simulated_log, totals
from tests.web.calls import MARKUP

DIVERGING_LATER = """
from freshrank.cli import main
from freshrank.core.training.trainer import Trainer
learn = Trainer.learn
def learn_and_diverge(self, examples):
    learn(self, examples)
    if self.tally.learned.impressions > 1000:
        wide = self.bundle.model.tables()["wide"]
        wide.values[:, :, 0], wide.dirty[:] = 1000, 2
Trainer.learn = learn_and_diverge
main()
"""


def test_the_dashboard_shows_lag_dead_letters_a_held_model_and_a_dead_trainer(deployment, page):
    def value(title):
        return page.locator(".chart", has_text=title).locator(".values")

    log, problems = simulated_log(1500), page.locator("#problems")
    deployment.start("trainer", program=("-c", DIVERGING_LATER), role="trainer")
    page.goto(deployment.url("trainer"))
    deployment.wait_for(lambda: "Trainer ready" in deployment.log("trainer"))
    deployment.send(log[:500])
    with closing(KafkaProducer(bootstrap_servers=deployment.settings.kafka)) as producer:
        producer.send(deployment.topics.clicks, MARKUP.encode()).get()
    waiting = deployment.status().lag
    assert 500 < waiting < 1000
    expect(value("Lag")).to_have_text(str(waiting))
    expect(problems).to_contain_text("3 of 3 partitions have no worker")

    deployment.start("worker", role="worker")
    deployment.send(log[500:1000])
    deployment.wait_until_learned(*totals(log[:1000]))
    expect(value("Lag")).to_have_text("0")
    page.goto(deployment.url("worker"))
    expect(page.locator("#letters")).to_contain_text(re.compile(f"^1.*{deployment.topics.clicks}"))

    deployment.send(log[1000:])
    status = deployment.wait_until_learned(*totals(log))
    expect(problems).to_contain_text(f"held back. The workers serve version {status.model_version}")
    expect(page.locator("#state")).to_contain_text("model held")
    expect(page.locator("#outcomes")).to_contain_text("shown1,500")
    expect(value("Click rate")).to_have_text(re.compile(r"^[345]\d(\.\d)?%$"))
    expect(page.locator("#live")).to_have_text("Live")
    page.get_by_label("User id").fill("u1")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Why").first.click()
    expect(page.locator(".why")).to_contain_text("a typical item scores")
    assert page.get_by_role("button", name="Dislike").count() == 0

    deployment.kill("trainer")
    expect(problems).to_contain_text("No trainer is reporting")
    expect(page.locator("#live")).to_have_text("Partly live")
    expect(page.locator("#quality.stale .age")).to_contain_text("the trainer's last report is")
    expect(page.locator(".chart", has_text="Throughput")).to_contain_text(re.compile(r"\d s ago"))
