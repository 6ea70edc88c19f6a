"""Train the example checkpoint, a network that reads smudged 3x5 digits, and save it as ml5 does.

python examples/make_digit_net.py
"""

import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "digit-net"
FONT = """
### .#. ### ### #.# ### ### ### ### ###
#.# ##. ..# ..# #.# #.. #.. ..# #.# #.#
#.# .#. ### ### ### ### ### ..# ### ###
#.# .#. #.. ..# ..# ..# #.# ..# #.# ..#
### ### ### ### ..# ### ### ..# ### ###
"""
HIDDEN_UNITS, STEPS, BATCH, LEARNING_RATE, NOISE = 24, 3000, 128, 0.3, 0.2


def smudged_digits(count, random):
    rows = [line.split() for line in FONT.strip().splitlines()]
    glyphs = np.array([[dot == "#" for row in rows for dot in row[digit]] for digit in range(10)])
    labels = random.integers(10, size=count)
    return glyphs[labels] + random.normal(0, NOISE, (count, 15)), labels


def forward(weights, images):
    hidden = np.maximum(images @ weights["hidden/kernel"] + weights["hidden/bias"], 0)
    scores = np.exp(hidden @ weights["output/kernel"] + weights["output/bias"])
    return hidden, scores / scores.sum(axis=1, keepdims=True)


def train(random):
    weights = {
        "hidden/kernel": random.normal(0, 0.3, (15, HIDDEN_UNITS)),
        "hidden/bias": np.zeros(HIDDEN_UNITS),
        "output/kernel": random.normal(0, 0.3, (HIDDEN_UNITS, 10)),
        "output/bias": np.zeros(10),
    }
    for _ in range(STEPS):
        images, labels = smudged_digits(BATCH, random)
        hidden, chances = forward(weights, images)
        output_error = (chances - np.eye(10)[labels]) / BATCH
        hidden_error = (output_error @ weights["output/kernel"].T) * (hidden > 0)
        layers = [("hidden", images, hidden_error), ("output", hidden, output_error)]
        for layer, inputs, error in layers:
            weights[f"{layer}/kernel"] -= LEARNING_RATE * inputs.T @ error
            weights[f"{layer}/bias"] -= LEARNING_RATE * error.sum(axis=0)
    return weights


def save(weights):
    FOLDER.mkdir(exist_ok=True)
    manifest = {}
    for name, array in weights.items():
        manifest[name] = {"filename": name.replace("/", "_"), "shape": array.shape}
        array.astype("<f4").tofile(FOLDER / manifest[name]["filename"])
    (FOLDER / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")


if __name__ == "__main__":
    random = np.random.default_rng(0)
    weights = train(random)
    save(weights)
    images, labels = smudged_digits(10_000, random)
    accuracy = np.mean(forward(weights, images)[1].argmax(axis=1) == labels)
    print(f"Saved {FOLDER}. It reads {accuracy:.1%} of new smudged digits right.")
