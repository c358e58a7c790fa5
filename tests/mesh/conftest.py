import pytest
from support.meshes import MEMBERS

import farside as far


@pytest.fixture
def mesh(context):
    """Three workers, in scope. Anything that would gather more than a little fails."""
    with far.Mesh(MEMBERS[:3], gather="refuse") as mesh:
        yield mesh
