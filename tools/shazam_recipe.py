"""The published Video Shazam recipe, written plainly: the baseline that we measure against.

Three pairs of MLP towers, 40 epochs of symmetric InfoNCE each in float32, summed cosines, Hungarian decoding.
"""

import argparse
import csv
import math
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

EMBEDDING_KEYS = ("audio_embeddings", "video_embeddings")
MEMBER_COUNT = 3
EPOCH_COUNT = 40
BATCH_SIZE = 512


def create_tower(input_dim: int) -> nn.Module:
    return nn.Sequential(nn.Dropout(0.2), nn.Linear(input_dim, 1024), nn.GELU(), nn.Dropout(0.3), nn.Linear(1024, 512))


def compute_cosines(towers: nn.ModuleList, audio: Tensor, video: Tensor) -> Tensor:
    return normalize(towers[0](audio), dim=-1) @ normalize(towers[1](video), dim=-1).mT


def train_towers(audio: Tensor, video: Tensor, seed: int, epoch_count: int, foreach: bool | None) -> nn.ModuleList:
    torch.manual_seed(seed)
    device = audio.device
    towers = nn.ModuleList([create_tower(audio.shape[1]), create_tower(video.shape[1])]).to(device)
    logit_scale = nn.Parameter(torch.tensor(-math.log(0.07), device=device))
    optimizer = torch.optim.AdamW([*towers.parameters(), logit_scale], weight_decay=0.05, foreach=foreach)
    batch_count = len(audio) // BATCH_SIZE
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=epoch_count * batch_count)
    labels = torch.arange(BATCH_SIZE, device=device)
    for _ in range(epoch_count):
        for rows in torch.randperm(len(audio), device=device).split(BATCH_SIZE)[:batch_count]:
            logits = compute_cosines(towers, audio[rows], video[rows]) * logit_scale.exp().clamp(max=100)
            loss = 0.5 * (cross_entropy(logits, labels) + cross_entropy(logits.T, labels))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
    return towers.eval()


def solve_samples(
    data_directory: Path,
    output: Path,
    epoch_count: int = EPOCH_COUNT,
    record_span: Callable[[str], AbstractContextManager[object]] = nullcontext,
    foreach: bool | None = None,
) -> None:
    """Match the samples of test.pkl. `record_span` wraps each stage, and `foreach` is AdamW's argument."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with record_span("set-up"):
        pairs = pickle.loads((data_directory / "train.pkl").read_bytes())
        samples = pickle.loads((data_directory / "test.pkl").read_bytes())
        train = []  # Audio, then video: (pairs, width).
        test = []  # Audio, then video: (samples, clips, width).
        for key in EMBEDDING_KEYS:
            train_embeddings = torch.tensor(pairs[key]).to(device, torch.float32)
            test_embeddings = torch.stack([torch.tensor(sample[key]) for sample in samples]).to(train_embeddings)
            mean = train_embeddings.mean(0)
            std = train_embeddings.std(0) + 1e-6
            train.append((train_embeddings - mean) / std)
            test.append((test_embeddings - mean) / std)
    members = []
    for seed in range(MEMBER_COUNT):
        with record_span("towers"):
            members.append(train_towers(train[0], train[1], seed, epoch_count, foreach))
    with record_span("matching"), torch.no_grad(), output.open("w", newline="") as file:
        similarity = torch.stack([compute_cosines(towers, test[0], test[1]) for towers in members]).sum(0)
        writer = csv.writer(file)
        writer.writerow(["subtaskID", "sample_id", *range(similarity.shape[1])])
        for sample, matrix in zip(samples, similarity.cpu().numpy(), strict=True):
            _, videos = linear_sum_assignment(matrix, maximize=True)
            writer.writerow([1, sample["sample_id"], *videos])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with a train.pkl and a test.pkl that you trust")
    parser.add_argument("output", type=Path, help="the CSV to write")
    args = parser.parse_args()
    solve_samples(args.data, args.output)


if __name__ == "__main__":
    main()
