"""Write a Video Shazam data set in the contest's format: simulated, or from a file of real features.

The directory gets train.pkl, test.pkl and truth.npz (`match[s, i]`: the video of audio i in sample s; `unseen[s, i]`:
no clip of that audio's source video is in train.pkl). The simulation's noise makes the published recipe score about
what it scores in the contest.
"""

import argparse
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

TRAIN_PAIR_COUNT = 29_994  # In the contest.
TEST_SAMPLE_COUNT = 1_184
SAMPLE_SIZE = 20
SHARED_DIM = 18  # Latent dimensions that audio and video have in common.
TOPIC_COUNT = 200
TEST_ONLY_FRACTION = 0.15  # Of the source videos.

type Array = NDArray[Any]
type Clips = tuple[Array, Array, Array]  # Audio embeddings, video embeddings, and the source video of each clip.


def sample_normal(rng: np.random.Generator, *shape: int) -> Array:
    return rng.standard_normal(shape, dtype=np.float32)


def sample_scales(rng: np.random.Generator, median: float, sigma: float, row_count: int) -> Array:
    """Return log-normal scale factors, (row_count, 1)."""
    return (median * rng.lognormal(0, sigma, (row_count, 1))).astype(np.float32)


def encode_latents(latents: Array, output_dim: int, mean_norm: float, rng: np.random.Generator) -> Array:
    """Map (clips, latent_dim) through a random network to noisy embeddings, (clips, output_dim)."""
    clip_count, latent_dim = latents.shape
    spectrum = rng.permutation(np.arange(1, latent_dim + 1, dtype=np.float32) ** -0.35)
    latents = latents * spectrum
    hidden = latents / latents.std() @ sample_normal(rng, latent_dim, 1024) / latent_dim**0.5
    hidden = np.maximum(hidden - 0.5, 0)
    hidden = (hidden - hidden.mean(0)) @ sample_normal(rng, 1024, 1024) / 16
    hidden = np.maximum(hidden - 0.3, 0)
    embeddings = (hidden - hidden.mean(0)) @ sample_normal(rng, 1024, output_dim)
    noise = 0.05 * sample_normal(rng, clip_count, output_dim)
    offset = sample_normal(rng, output_dim)
    embeddings = embeddings / embeddings.std() + noise + offset
    return embeddings * np.float32(mean_norm / np.linalg.norm(embeddings, axis=1).mean())


def simulate(clip_count: int, rng: np.random.Generator, max_clips_per_video: int = 24) -> Clips:
    """Sample clips whose audio and video share a latent scene, and where clips of one source video are similar."""
    clips_per_video = np.minimum(rng.zipf(2.05, clip_count), max_clips_per_video)
    source = np.repeat(np.arange(clip_count), clips_per_video)[:clip_count]
    video_count = source[-1] + 1
    topics = sample_normal(rng, TOPIC_COUNT, SHARED_DIM)[rng.integers(TOPIC_COUNT, size=video_count)]
    drift = sample_scales(rng, 0.17, 0.9, video_count)[source]  # How much the clips of one video differ.
    video_scenes = topics + sample_normal(rng, video_count, SHARED_DIM)
    scenes = 0.7 * video_scenes[source] + drift * sample_normal(rng, clip_count, SHARED_DIM)
    video_only = sample_normal(rng, video_count, 64)[source] + drift * sample_normal(rng, clip_count, 64)

    source_noise = sample_scales(rng, 0.55, 0.35, video_count) * sample_normal(rng, video_count, SHARED_DIM)
    clip_noise = sample_scales(rng, 0.7, 0.3, clip_count) * sample_normal(rng, clip_count, SHARED_DIM)
    audio_scenes = scenes + source_noise[source] + clip_noise
    audio_only = 0.5 * sample_normal(rng, video_count, 12)[source] + 0.85 * sample_normal(rng, clip_count, 12)

    audio = encode_latents(np.hstack([audio_scenes, audio_only]), 768, 2, rng)
    video = encode_latents(np.hstack([scenes, video_only]), 1024, 50, rng)
    return audio, video, source


def read_features(path: Path, max_clips_per_video: int) -> Clips:
    """Read an .npz of `audio` and `video`, each (videos, clips, width)."""
    features = np.load(path)
    audio = features["audio"][:, :max_clips_per_video].astype(np.float32)
    video = features["video"][:, :max_clips_per_video].astype(np.float32)
    source = np.repeat(np.arange(len(audio)), audio.shape[1])
    return np.vstack(audio), np.vstack(video), source


def write_contest_files(
    output_directory: Path, clips: Clips, pair_count: int, max_sample_count: int, rng: np.random.Generator
) -> None:
    """Save `pair_count` clips as train.pkl, and others as the shuffled samples of test.pkl."""
    if any((output_directory / name).exists() for name in ("train.pkl", "test.pkl")):
        raise SystemExit(f"{output_directory} contains data already. Choose a new directory, or delete this one.")
    audio, video, source = clips
    if len(source) < pair_count + SAMPLE_SIZE:
        raise SystemExit(f"{pair_count} pairs leave no test sample among the {len(source)} clips. Lower --pairs.")
    is_test_only = (rng.random(source[-1] + 1) < TEST_ONLY_FRACTION)[source]
    train_rows, test_rows = np.split(np.argsort(is_test_only + rng.random(len(source))), [pair_count])
    sample_count = min(max_sample_count, len(test_rows) // SAMPLE_SIZE)
    sample_rows = rng.permutation(test_rows)[: sample_count * SAMPLE_SIZE].reshape(sample_count, SAMPLE_SIZE)
    shuffles = np.array([rng.permutation(SAMPLE_SIZE) for _ in sample_rows])
    samples = [
        {"sample_id": index, "audio_embeddings": audio[rows], "video_embeddings": video[rows[shuffle]]}
        for index, (rows, shuffle) in enumerate(zip(sample_rows, shuffles, strict=True))
    ]
    train_rows = rng.permutation(train_rows)
    pairs = {"audio_embeddings": audio[train_rows], "video_embeddings": video[train_rows]}
    is_unseen = ~np.isin(source, source[train_rows])
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "train.pkl").write_bytes(pickle.dumps(pairs))
    (output_directory / "test.pkl").write_bytes(pickle.dumps(samples))
    np.savez(output_directory / "truth.npz", match=shuffles.argsort(1), unseen=is_unseen[sample_rows])


def write_simulated_data(output_directory: Path, pair_count: int, sample_count: int, seed: int) -> None:
    """Simulate exactly the clips that `pair_count` pairs and `sample_count` samples need, and write them."""
    rng = np.random.default_rng(seed)
    clips = simulate(pair_count + sample_count * SAMPLE_SIZE, rng)
    write_contest_files(output_directory, clips, pair_count, sample_count, rng)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--real", type=Path, help="an .npz of real features, split in the contest's proportion")
    parser.add_argument("--pairs", type=int, help="training pairs; the contest's fraction by default")
    parser.add_argument("--samples", type=int, default=TEST_SAMPLE_COUNT, help="test samples, at most")
    parser.add_argument("--most-per-video", type=int, default=24, help="clips cut from one video, at most")
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    contest_clip_count = TRAIN_PAIR_COUNT + TEST_SAMPLE_COUNT * SAMPLE_SIZE
    if args.real:
        clips = read_features(args.real, args.most_per_video)
        pair_count = args.pairs or len(clips[0]) * TRAIN_PAIR_COUNT // contest_clip_count
    else:
        pair_count = args.pairs or TRAIN_PAIR_COUNT
        clip_count = max(contest_clip_count, pair_count + args.samples * SAMPLE_SIZE)
        clips = simulate(clip_count, rng, args.most_per_video)
    write_contest_files(args.output_directory, clips, pair_count, args.samples, rng)


if __name__ == "__main__":
    main()
