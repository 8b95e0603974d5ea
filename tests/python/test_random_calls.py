"""Seeded random mixes of shapes, dtypes, views and options."""

import itertools

import pytest
import torch

from oracle import check, make_inputs
from views import VIEWS

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

FLOATS = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@hypothesis.settings(derandomize=True, database=None, deadline=None, max_examples=20)
@hypothesis.given(
    lengths=st.lists(st.integers(0, 70), min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (2, 2), (2, 6)]),
    dims=st.sampled_from([(8, 8), (60, 60), (128, 64), (96, 192)]),
    options=st.fixed_dictionaries({"state_v_first": st.booleans(), "tiled_heads": st.booleans()}),
    data=st.data(),
)
def test_any_mix_of_shapes_dtypes_and_views(device, lengths, heads, dims, options, data):
    offsets = [0, *itertools.accumulate(lengths)]
    (H, HV), (K, V) = heads, dims
    x = make_inputs(device, torch.float32, T=offsets[-1], H=H, HV=HV, K=K, V=V, offsets=offsets)
    if options["state_v_first"]:
        x["initial_state"] = x["initial_state"].mT
    for name, tensor in x.items():
        dtype = data.draw(FLOATS) if tensor.is_floating_point() else tensor.dtype
        x[name] = data.draw(st.sampled_from([torch.clone, *VIEWS]))(tensor.to(dtype))
    check(**x, **options)
