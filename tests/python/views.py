"""Ways to hold the same values in memory that is not dense."""

import torch


def offset_by_one(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def every_other_element(x):
    return torch.stack([torch.zeros_like(x), x], -1)[..., 1]


def reversed_dims(x):
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


VIEWS = [offset_by_one, every_other_element, reversed_dims]
