"""One of the two processes of test_ddp.py: `python ddp_worker.py FOLDER RANK`."""

import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from scans import scans
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shapeloss as sl
from shapeloss.demo.unet import UNet

STEPS = 4


class NetAndLoss(nn.Module):
    """As Lightning has it: the loss is inside the wrapper."""

    def __init__(self, net, criterion):
        super().__init__()
        self.net, self.criterion = net, criterion

    def forward(self, images, labels):
        return self.criterion(self.net(images), labels)


def run(model, rank, *, calibration, two_heads=False, inside=False):
    torch.manual_seed(rank)
    net = UNet(2, widths=(4, 8))
    net = sl.WithDistanceHead(net, model) if two_heads else net
    criterion = sl.ShapeLoss(model, calibration=calibration, ramp_steps=2)
    if inside:
        step_loss = DistributedDataParallel(NetAndLoss(net, criterion))
    else:
        step_loss = NetAndLoss(DistributedDataParallel(net), criterion)
    optimizer = torch.optim.Adam(step_loss.parameters(), 1e-2)
    for step in range(STEPS):
        images, labels = scans(2, [100 + 10 * rank + step])
        if (rank, step) == (1, 1):
            labels.zero_()  # one rank has no shape to compare, and must still take part
        optimizer.zero_grad()
        step_loss(images, labels).backward()
        optimizer.step()
        if rank == 0:  # validation, with criterion.eval() forgotten
            with torch.no_grad():
                criterion(net.eval()(images), labels)
            net.train()
    return {
        "parameters": [parameter.detach() for parameter in net.parameters()],
        "weights": criterion.term_weights,
        "terms": criterion.terms,
        "steps": int(criterion.steps),
    }


def faults_and_coverage(model, rank):
    """Rank 1 meets a bad label, as it would on a GPU, and then only empty patches."""
    criterion = sl.ShapeLoss(model)
    step_loss = DistributedDataParallel(NetAndLoss(UNet(2, widths=(4, 8)), criterion))
    images, labels = scans(2, [100])
    with (
        mock.patch("shapeloss._utils.checks.is_readable", return_value=False),
        mock.patch("shapeloss.losses._target.is_readable", return_value=False),
    ):
        for factor in (7, 0, 0):
            step_loss(images, labels * factor if rank else labels).backward()
    try:
        criterion.check()
    except ValueError as error:
        return str(error), criterion.coverage()
    return "", criterion.coverage()


CASES = {
    "running": {"calibration": "running"},
    "learnable": {"calibration": "learnable"},
    "running, two heads": {"calibration": "running", "two_heads": True},
    "learnable, two heads": {"calibration": "learnable", "two_heads": True},
    "running, inside the wrapper": {"calibration": "running", "inside": True},
    "learnable, inside the wrapper": {"calibration": "learnable", "inside": True},
}

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group(
        "gloo", (folder / "store").as_uri(), timedelta(seconds=120), world_size=2, rank=rank
    )
    model = sl.ShapeModel.load(folder / "model.safetensors")
    results = {name: run(model, rank, **options) for name, options in CASES.items()}
    results["faults"] = faults_and_coverage(model, rank)
    torch.save(results, folder / f"rank{rank}.pt")
    dist.destroy_process_group()
