"""Trains a small convolutional network on generated images, on a GPU if there is one.

    hpctune run -- python train.py
    hpctune run -- torchrun --nproc-per-node 2 train.py --workers 2

This is an ordinary PyTorch script. It has no marks, and does not import hpctune.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

CLASSES = 10


class Stripes(Dataset):
    """Noisy images of stripes, whose class is the number of stripes."""

    def __init__(self, count, size):
        self.count, self.size = count, size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        label = index % CLASSES
        stripes = torch.sin(torch.linspace(0, 6.28 * (label + 1), self.size) + index)
        return stripes + torch.randn(3, self.size, self.size), label


def make_model(width):
    layers = [nn.Conv2d(3, width, 3, padding=1), nn.ReLU()]
    for _ in range(3):
        layers += [nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


@torch.no_grad()
def evaluate(model, loader, device):
    model.eval()
    right = 0
    for images, labels in loader:
        right += (model(images.to(device)).argmax(1) == labels.to(device)).sum().item()
    model.train()
    return right / len(loader.dataset)


def train(model, loader, test_loader, device, args):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    step = 0
    while True:
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % args.log_every == 0:
                log(f"step {step} loss {loss.item():.3f}")
            if step % args.eval_every == 0:
                log(f"accuracy {evaluate(model, test_loader, device):.2f}")
            if step == args.steps:
                return


def log(line):
    if os.environ.get("RANK", "0") == "0":
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--log-every", type=int, default=10)
    parser.add_argument("--eval-every", type=int, default=200)
    parser.add_argument("--workers", type=int, default=0, help="of each DataLoader")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--image-size", type=int, default=32)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    model, sampler = make_model(args.width).to(device), None
    images = Stripes(500 * args.batch, args.image_size)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        model, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(images)
    loader = DataLoader(images, args.batch, sampler=sampler, num_workers=args.workers)
    test_loader = DataLoader(Stripes(20 * args.batch, args.image_size), args.batch, num_workers=args.workers)
    train(model, loader, test_loader, device, args)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
