"""Run by test_portable_schedules.py in a process of its own, since it changes the CUDA context."""

import re

import torch

from gated_delta import chunk_gated_delta_rule, plan
from gradients import gradients
from oracle import assert_close
from schedules import assert_right_everywhere, portable_inputs, run_as

x = portable_inputs(T=16384, H=2, HV=4)
uncut = gradients(x | {"batch_invariant": True})
for count in (16, 48, 108):
    if count > torch.cuda.get_device_properties(0).multi_processor_count:
        break
    green = torch.cuda.GreenContext.create(num_sms=count, device_id=0)
    green.set_context()
    reason = plan(chunk_gated_delta_rule, **x).reason
    # The driver rounds the count up to a multiple of at most 8.
    assert abs(int(re.search(r"cuts on (\d+) blocks", reason)[1]) - count) < 8, reason
    results = run_as("cuts", **x)
    with torch.autograd.set_multithreading_enabled(False):
        found = gradients(x)
    torch.cuda.synchronize()
    green.pop_context()
    assert_right_everywhere(results, x)
    for name in "qkv":
        assert_close(found[name], uncut[name], 0.03, over=(1, 3))
