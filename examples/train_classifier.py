"""Train a small classifier on MNIST or a relative, on the GPU if there is one.

    python examples/train_classifier.py FOLDER_URL [--name emnist-letters] [--steps 1000]

FOLDER_URL is any folder that holds the IDX files: a URL or a local path. Needs torch.
"""

import argparse
import itertools

import torch
from torch import nn

import fetchd


def train(model, data, steps):
    optimizer = torch.optim.Adam(model.parameters())
    batches = data.batches(128, shuffle=True, seed=0, repeat=True, normalize=True)
    for step, (images, labels) in enumerate(itertools.islice(batches, steps), start=1):
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step:5}  loss {loss.item():.3f}")


@torch.no_grad()
def accuracy(model, data):
    batches = data.batches(1000, normalize=True)
    return sum(
        (model(images).argmax(1) == labels).sum().item() for images, labels in batches
    ) / len(data)


def main():
    parser = argparse.ArgumentParser(description="Train a small classifier on MNIST or a relative.")
    parser.add_argument("folder_url")
    parser.add_argument("--name", help="which data set, if the folder holds several")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()

    training, test = (
        fetchd.load_dataset_sync(
            arguments.folder_url, split=split, name=arguments.name, framework="torch"
        )
        for split in ("train", "test")
    )
    torch.manual_seed(0)
    pixels, classes = training.images[0].numel(), int(training.labels.max()) + 1
    model = nn.Sequential(nn.Flatten(), nn.Linear(pixels, 128), nn.ReLU(), nn.Linear(128, classes))
    train(model.to(training.images.device), training, arguments.steps)
    print(f"Test accuracy: {accuracy(model, test):.1%}")


if __name__ == "__main__":
    main()
