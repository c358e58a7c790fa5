"""A dashboard shows as much of a released worker as that can say."""

import pytest
from support.dashboards import open_page
from support.harness import W0, W1

import farside as far


@pytest.mark.thorough
@pytest.mark.parametrize("release", ["0.1.0"], indirect=True)
def test_a_worker_of_the_first_release_beside_one_of_this(release, fleet, tmp_path, request):
    old = release.start_worker(tmp_path / "old.log")
    request.addfinalizer(old.close)
    context = fleet.connect(old.ready(), fleet.worker())
    with open_page(context.dashboard().url) as page:
        there = far.ones((300, 300), device=W0).to_device(W1)
        back = there.to_device(W0)

        def seen_working(page):
            for _ in range(20):
                back @ back
            return page.costs("time").get("back @ back")

        page.until(seen_working)
        page.until(lambda page: page.costs("movement") == {"back = there.to_device(W0)": 720_000})
        page.until(lambda page: page.pairs() == {("worker 1", "worker 0"): 720_000})
        page.until(lambda page: [worker["old"] for worker in page.data["workers"]] == [True, False])
        page.until(lambda page: page.memory("worker 0") >= 720_000)
        assert "task:0" in page.until(lambda page: page.data["costs"]["memory"])["why"]
    assert float(far.sum(back)) == 90_000
    context.close()
