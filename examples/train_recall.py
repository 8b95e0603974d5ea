"""Train a two-layer Gated DeltaNet on associative recall, beside its twin on a PyTorch loop.

A sequence lists pairs of a key and a value, then the same pairs in another order. The model must
predict each value of the second half from its key. Both models start from the same weights and see
the same batches, so their losses should stay together.
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gated_delta import chunk_gated_delta_rule

SYMBOLS, PAIRS, BATCH = 32, 8, 32
WIDTH, HEADS, HEAD_SIZE = 64, 2, 32

Rule = Callable[..., Tensor]


def library_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **gate: Any) -> Tensor:
    o, _ = chunk_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        use_qk_l2norm_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        use_gate_in_kernel=True,
        **gate,
    )
    return o


def loop_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, A_log: Tensor, dt_bias: Tensor
) -> Tensor:
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    decay = torch.exp(-A_log.exp() * F.softplus(g + dt_bias))
    state = q.new_zeros(len(q), HEADS, HEAD_SIZE, HEAD_SIZE)
    rows = (x[..., None, :] for x in (q, k, v, decay[..., None], beta.sigmoid()[..., None]))
    outputs = []
    for q_t, k_t, v_t, decay_t, beta_t in zip(*(x.unbind(1) for x in rows), strict=True):
        state = decay_t * state
        state = state + k_t.mT @ (beta_t * (v_t - k_t @ state))
        outputs.append((q_t @ state)[..., 0, :])
    return torch.stack(outputs, 1).mul(HEAD_SIZE**-0.5)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.project = nn.Linear(2 * WIDTH, HEADS * (3 * HEAD_SIZE + 2), bias=False)
        self.A_log = nn.Parameter(torch.zeros(HEADS))
        self.dt_bias = nn.Parameter(torch.full((HEADS,), -4.0))
        self.output = nn.Linear(HEADS * HEAD_SIZE, WIDTH, bias=False)

    def forward(self, x: Tensor, rule: Rule) -> Tensor:
        # Seeing the token before lets a layer store a value under the key that preceded it.
        normed = self.norm(x)
        previous = F.pad(normed[:, :-1], (0, 0, 1, 0))
        heads = self.project(torch.cat([normed, previous], -1)).unflatten(-1, (HEADS, -1))
        q, k, v = heads[..., :-2].chunk(3, -1)
        o = rule(q, k, v, heads[..., -2], heads[..., -1], A_log=self.A_log, dt_bias=self.dt_bias)
        mixed: Tensor = self.output(F.rms_norm(o, [HEAD_SIZE], eps=1e-5).flatten(2))
        return x + mixed


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(2 * SYMBOLS, WIDTH)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))

    def forward(self, tokens: Tensor, rule: Rule) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, rule)
        logits: Tensor = self.head(x[:, 2 * PAIRS :: 2])  # at the keys of the second half
        return logits


def recall_batch() -> tuple[Tensor, Tensor]:
    """Tokens [BATCH, 4 PAIRS], and the values [BATCH, PAIRS] of the second half."""
    keys = torch.rand(BATCH, SYMBOLS).argsort()[:, :PAIRS]
    values = torch.randint(SYMBOLS, (BATCH, PAIRS))
    order = torch.rand(BATCH, PAIRS).argsort()
    keys, values = (torch.cat([x, x.gather(1, order)], 1) for x in (keys, values))
    return torch.stack([SYMBOLS + keys, values], -1).flatten(1), values[:, PAIRS:]


def train(steps: int) -> Iterator[list[float]]:
    """For each step, the loss with the library and the loss with the loop."""
    torch.manual_seed(0)
    first = Model()
    models: dict[Rule, Model] = {library_rule: first, loop_rule: copy.deepcopy(first)}
    optimizer = torch.optim.Adam(nn.ModuleList(models.values()).parameters(), lr=3e-3)
    for _ in range(steps):
        tokens, answers = recall_batch()
        losses = [
            F.cross_entropy(model(tokens, rule).mT, answers) for rule, model in models.items()
        ]
        optimizer.zero_grad()
        torch.autograd.backward(losses)
        optimizer.step()
        yield [loss.item() for loss in losses]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    print("step  gated_delta  PyTorch loop")
    for step, (ours, loop) in enumerate(train(parser.parse_args().steps), 1):
        if step == 1 or step % 20 == 0:
            print(f"{step:4}  {ours:11.4f}  {loop:12.4f}", flush=True)
