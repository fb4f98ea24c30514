"""The peers of `bench.ratios` compute the same features as the encoders that they are timed against."""

import numpy as np
import pytest

from bench.ratios.cases import ENCODERS, load_encoder
from bench.ratios.workload import Workload, draw_shape


@pytest.mark.parametrize("encoder", ENCODERS)
def test_peer_matches_encoder(tmp_path, encoder):
    workload = Workload(tmp_path, seed=0, row_count=50, column_count=16, k=12)
    expected = ENCODERS[encoder][2](workload.X, workload.centres)
    assert expected.any()
    np.testing.assert_allclose(load_encoder(workload, encoder).transform(workload.X), expected, rtol=1e-3, atol=2e-3)


def test_shapes_depend_only_on_size_and_seed():
    assert draw_shape("large", 1) == draw_shape("large", 1) != draw_shape("large", 2)
