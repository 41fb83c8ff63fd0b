import pytest
from msgspec.structs import replace

from tandem.placement.decode_shapes import decode_shapes, reduced_shapes
from tests.support.simulated.rank import capacity


def test_the_worked_example():
    found = {(shape.sequences, shape.rows) for shape in decode_shapes(8, (0, 1, 3), 15)}
    plain, drafter = {(1, 1), (2, 2), (4, 4), (8, 8)}, {(1, 4), (2, 8), (4, 16), (8, 16), (8, 32)}
    assert found == plain | drafter | {(8, 48), (8, 64)}


@pytest.mark.parametrize("max_num_seqs", [1, 2, 3, 8, 20, 64, 70, 300])
@pytest.mark.parametrize("depths", [(0,), (3,), (15,), (0, 1, 3), (0, 3, 7), (0, 3, 15)])
@pytest.mark.parametrize("copied", [0, 2, 7, 15])
def test_every_step_that_the_scheduler_must_be_able_to_plan_has_a_shape(max_num_seqs, depths, copied):
    full = capacity(max_num_seqs=max_num_seqs, depths=depths, max_copy_tokens=copied)
    check_shapes(full, max_num_seqs, depths, copied)
    for most in (1, 4, 7):
        shapes = reduced_shapes(max_num_seqs, depths, copied, most)
        assert len(shapes) <= most
        check_shapes(replace(full, decode_shapes=shapes), max_num_seqs, depths, copied)


def test_the_worked_example_of_reduced_shapes():
    found = [(shape.sequences, shape.rows) for shape in reduced_shapes(64, (0, 1, 3), 15, most=7)]
    assert found == [(1, 1), (4, 4), (8, 8), (8, 16), (16, 32), (32, 64), (64, 128)]


def check_shapes(sizes, max_num_seqs, depths, copied):
    assert sizes.shape_for([max(8, copied + 1, depths[-1] + 1)])
    for count in range(1, max_num_seqs + 1):
        required = sizes.shape_for([depths[0] + 1] * count)
        assert set(sizes.depths_for(count)) <= set(sizes.depths_for(required.sequences))
        if count <= 64 and copied:
            assert sizes.shape_for([1] * (count - 1) + [copied + 1])
