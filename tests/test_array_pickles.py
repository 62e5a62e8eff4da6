import pickle

import numpy as np
import pytest

from tokenloom.nodes.io.formats.pickles import unpickle_column
from tokenloom.schemas import RecordError


@pytest.mark.parametrize("protocol", range(6))
def test_pickles_of_one_length_keep_their_own_content_type_and_shape(protocol):
    chance = np.random.RandomState(protocol)
    kinds = [("<u2", 600), ("<i2", 600), (">u2", 600), ("<f2", (20, 30)), ("<f2", (30, 20))]
    for dtype, shape in kinds * 2:
        for order in "CCFFC":
            array = np.asarray(chance.randint(0, 100, shape), dtype, order)
            found = unpickle_column(pickle.dumps(array, protocol))
            assert (found.tolist(), found.dtype.kind) == (array.tolist(), array.dtype.kind)


def test_a_known_length_lets_nothing_else_through():
    data = pickle.dumps(np.arange(600), 4)
    unpickle_column(data)
    with pytest.raises(RecordError, match="_reconstrucX"):
        unpickle_column(data.replace(b"_reconstruct", b"_reconstrucX"))
    with pytest.raises(ValueError, match="broken pickle"):
        unpickle_column(data[:-1] + b"\xff")
