"""Serve the example checkpoint on loopback, pull it, load it, and read a digit with it."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

import fetchd

# A four that the network has never seen: it has a stray dot.
DRAWING = ["#.#", "#.#", "###", "..#", ".##"]


def main():
    with serving(Path(__file__).parent) as origin, tempfile.TemporaryDirectory() as cache:
        url = f"{origin}/digit-net/"
        os.environ["FETCHD_CACHE_DIR"] = cache  # Leave nothing in your own cache.

        print(f"$ fetchd pull {url}", flush=True)
        subprocess.run([sys.executable, "-m", "fetchd", "pull", url], check=True)

        print(f'\n>>> weights = fetchd.load_checkpoint_sync("{url}")')
        weights = fetchd.load_checkpoint_sync(url)
        for name, array in weights.items():
            print(f"{name:14} {array.dtype} {array.shape}")

        chances = predict(weights, np.array([dot == "#" for dot in "".join(DRAWING)]))
        print("", *(row.replace("#", "##").replace(".", "  ") for row in DRAWING), sep="\n    ")
        print(f"\nPrediction: {chances.argmax()} ({chances.max():.0%} sure)")


def predict(weights, image):
    hidden = np.maximum(image @ weights["hidden/kernel"] + weights["hidden/bias"], 0)
    scores = np.exp(hidden @ weights["output/kernel"] + weights["output/bias"])
    return scores / scores.sum()


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder):
    os.environ["no_proxy"] = "127.0.0.1"
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


if __name__ == "__main__":
    main()
