"""The update, compiled for TPUs that aren't there, moves no byte more than it must."""

import importlib.util

import pytest

import policies
from benchmarks import update_traffic

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="needs the tpu extra"
)


@pytest.mark.parametrize("topology", update_traffic.TOPOLOGIES)
@pytest.mark.parametrize(
    ("name", "floor"), [("collage_light", 18), ("collage_plus", 22), ("fp32", 28)]
)
def test_the_update_is_one_pass(name, floor, topology):
    policy = policies.get(name)
    shared_read = 4 if policy.param_dtype == "float32" else 2
    traffic = update_traffic.measure(policy, topology)
    assert traffic.moved == pytest.approx(floor + shared_read, rel=0.02)
    assert traffic.temporary < 0.01


@pytest.mark.breadth
@pytest.mark.parametrize(("name", "kept"), [("collage_8bit", 5.06), ("collage_6byte", 4.06)])
def test_block_formats_store_no_temporary(name, kept):
    traffic = update_traffic.measure(policies.get(name), "v5p:2x2x1", ((8, 2048, 8192),))
    # The state is read and written. Clipping, the scales and the update each read the gradient, and
    # the scales need the moments too. The compiler counts 1.3 for moving scales to and fro.
    assert traffic.moved < 2 * kept + 3 * 2 + 2 + 1.5
    assert traffic.temporary < 0.3
