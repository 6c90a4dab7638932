"""Fit one linear model on four processes, each with its own data."""

import sys

import torch

from omnidist import avg_grads, dist_statistics_scalar, fork, get_rank, is_master, sync_params

if fork(4):  # The parent waits here; the four ranks continue.
    sys.exit()

torch.manual_seed(get_rank())
model = torch.nn.Linear(3, 1)
sync_params(model)  # All ranks start from rank 0's parameters.
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(51):
    x = torch.randn(32, 3)
    errors = (model(x).squeeze(1) - x @ torch.tensor([1.0, -2.0, 3.0])) ** 2
    optimizer.zero_grad()
    errors.mean().backward()
    avg_grads(model)  # Each rank now has the gradient of all 128 samples.
    optimizer.step()
    mean, std = dist_statistics_scalar(errors)
    if is_master() and step % 10 == 0:
        print(f"step {step:2}: squared error {mean:.4f} ± {std:.4f}")
