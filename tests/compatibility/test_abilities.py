"""A worker of the first release does not list what it has, so the client keeps a list of what it lacks."""

import json

import pytest
from support.releases import TODAY

from farside.runtime.workers.abilities import LATER_DTYPES, LATER_OPS


@pytest.mark.parametrize("release", ["0.1.0"], indirect=True)
def test_the_later_ops_and_dtypes_are_those_that_the_first_release_lacks(release, tmp_path):
    then, now = (json.loads(source.run("support.built_ins", cwd=tmp_path)) for source in (release, TODAY))
    later = {kind: set(now[kind]) - set(then[kind]) for kind in now}
    assert later == {"ops": LATER_OPS, "dtypes": LATER_DTYPES}, "update the lists in runtime/workers/abilities.py"
