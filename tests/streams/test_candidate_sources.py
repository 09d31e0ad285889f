"""A source of candidates from a package outside ours, in a real worker."""

import json

SOURCES = """
import freshrank

class Sequels(freshrank.CandidateSource):
    def candidates(self, request):
        if request.user == "bob":
            raise KeyError("bob")
        return [f"{item}-2" for item in request.clicks]
"""


def test_a_worker_lists_a_sources_items_and_reports_its_faults(deployment, tmp_path, monkeypatch):
    (tmp_path / "outside.py").write_text(SOURCES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    source = {"source": "outside:Sequels", "share": 0.5}
    settings = {"role": "worker", "top_k": 4, "candidates": 4, "explore_share": 0}
    missing = json.dumps({"sequels": source | {"source": "outside:Prequels"}})
    assert "cannot import candidate_sources.sequels" in deployment.failure(
        candidate_sources=missing, **settings
    )

    for item in ["dune", "dune-2", *range(50)]:
        deployment.client.item(item, {})
    deployment.client.flush()
    deployment.start(candidate_sources=json.dumps({"sequels": source}), **settings)
    for user in ("ann", "bob"):
        deployment.client.click(user, "dune")
    ann, bob = (
        [one.item for one in deployment.wait_for_list(user).items] for user in ("ann", "bob")
    )
    assert ("dune-2" in ann, "dune-2" in bob, len(bob)) == (True, False, 4)

    def reported():
        return [stall for stall in deployment.status().stalls if "candidate_sources" in stall]

    assert "fails with KeyError" in deployment.wait_for(reported)[0]
    assert "KeyError: 'bob'" in deployment.log()
