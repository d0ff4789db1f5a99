"""Compare config variants of Find the Order on one labeled split, with an unlimited budget.

The table goes to stdout, and progress to stderr. Transcripts, model scores and adapters are cached on disk.
"""

import argparse
import math
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np

import kernel_lib as kl
from tools import score, tables
from tools.experiment_cache import CachedModels, open_cached_models

BASELINE_NAME = "default"
COLUMN_NAMES = ("Variant", "Score", "Score difference", "Brier", "Brier difference", "Seconds")


class VariantResult(NamedTuple):
    scores: kl.Array  # By dialogue, from 0 to 100.
    brier_scores: kl.Array  # By dialogue, times 100.
    seconds: float  # Without loading the models.


def parse_variants(shared_changes: str, variants: Sequence[Sequence[str]]) -> dict[str, kl.OrderConfig]:
    """Return the config of the baseline, then of each (name, changes), by name."""
    baseline = kl.OrderConfig.parse(shared_changes)
    configs = {BASELINE_NAME: baseline}
    for name, changes in variants:
        if not name.strip() or name in configs:
            raise kl.SetupError(f"--variant {name!r}: the name must be non-empty, distinct and not {BASELINE_NAME!r}.")
        try:
            configs[name] = baseline.override(kl.parse_assignments(changes))
        except kl.SetupError as error:
            raise kl.SetupError(f"--variant {name!r}: {error}") from None
    return configs


def read_true_answers(split: Path, dialogues: Sequence[kl.Dialogue]) -> list[list[int]]:
    """Return the true answer of each of `dialogues`."""
    _, true_answers = score.read_truth(split)
    for dialogue in dialogues:
        if not kl.is_permutation(true_answers.get(dialogue.id), dialogue.turn_count):
            raise kl.SetupError(f"Dialogue {dialogue.id} of {split} has no true answer of {dialogue.turn_count} turns.")
    return [true_answers[dialogue.id] for dialogue in dialogues]


def check_training_split(train_directory: Path, split: Path, configs: Mapping[str, kl.OrderConfig]) -> None:
    """Refuse a training split that OrderRun would only warn about, since the table would then show untuned scores."""
    labeled_count = len(kl.read_labeled_dialogues(train_directory, split))
    for name, config in configs.items():
        if labeled_count < 2 * config.validation_size:
            raise kl.SetupError(
                f"Variant {name!r} requires {2 * config.validation_size} labeled dialogues (2 * validation_size); "
                f"--train {train_directory} contains {labeled_count}."
            )


def run_variant(
    dialogues: list[kl.Dialogue], config: kl.OrderConfig, models: CachedModels, args: argparse.Namespace
) -> tuple[list[kl.DialogueResult], float]:
    """Make the notebook's calls. Return the results, and the seconds that the stages took."""
    models.remove_adapter()
    run = kl.OrderRun(
        dialogues, train_dir=args.train, output=None, budget=math.inf, seed=args.seed, config=config, models=models
    )
    start_time = time.perf_counter()
    run.order_by_pairs()
    if args.train:
        run.fine_tune()
        if not models.adapter:
            raise kl.SetupError(" ".join([f"--train {args.train} gave no adapter.", *run.recovery.warnings]))
    if not args.no_search:
        run.search()
    seconds = time.perf_counter() - start_time
    for line in kl.format_problems(run.dialogues):
        kl.logger.warning(line)
    return run.dialogues, seconds


def score_results(
    results: Sequence[kl.DialogueResult], true_answers: Sequence[list[int]], seconds: float
) -> VariantResult:
    scores = []
    brier_scores = []
    for result, true_answer in zip(results, true_answers, strict=True):
        labeled = kl.LabeledDialogue(result.dialogue, tuple(kl.invert_permutation(true_answer)))
        scores.append(kl.score_dialogue(result.answer, true_answer))
        brier_scores.append(kl.compute_brier_score(result.prediction, labeled))
    return VariantResult(100 * np.array(scores), 100 * np.array(brier_scores), seconds)


def run_experiment(args: argparse.Namespace) -> dict[str, VariantResult]:
    configs = parse_variants(args.config, args.variant)
    kl.parse_seed(args.seed)
    dialogues = kl.read_split(args.split)[: args.first]
    true_answers = read_true_answers(args.split, dialogues)
    if args.train:
        check_training_split(args.train, args.split, configs)
    kl.install_default_log_handler()
    variant_results = {}
    with open_cached_models(args.cache, args.asr, args.lm) as models:
        for name, config in configs.items():
            kl.logger.info("Variant %s, on %d dialogues", name, len(dialogues))
            results, seconds = run_variant(dialogues, config, models, args)
            variant_results[name] = score_results(results, true_answers, seconds)
    return variant_results


def format_results(results: Mapping[str, VariantResult]) -> str:
    baseline = results[BASELINE_NAME]

    def format_difference(values: kl.Array, baseline_values: kl.Array) -> str:
        return "" if values is baseline_values else score.format_mean(values - baseline_values, "+")

    rows = [
        (
            name,
            score.format_mean(result.scores),
            format_difference(result.scores, baseline.scores),
            score.format_mean(result.brier_scores),
            format_difference(result.brier_scores, baseline.brier_scores),
            f"{result.seconds:.1f}",
        )
        for name, result in results.items()
    ]
    return tables.format_table(COLUMN_NAMES, rows)


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", type=Path, help="an audio or text split with its true answers")
    parser.add_argument(
        "--variant",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "CHANGES"),
        help='a row of the table, such as: --variant sharp "beam_temperature=2, beam_weight=1"',
    )
    parser.add_argument("--config", default="", metavar="CHANGES", help="config fields to change in every row")
    parser.add_argument("--train", type=Path, metavar="DIR", help="fine-tune on this labeled split")
    parser.add_argument("--lm", type=Path, metavar="DIR", help="the language model (default: as in the notebook)")
    parser.add_argument("--asr", type=Path, metavar="DIR", help="the Whisper model (default: as in the notebook)")
    parser.add_argument("--cache", type=Path, default=".experiment_cache", metavar="DIR", help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of fine-tuning (default: %(default)s)")
    parser.add_argument("--no-search", action="store_true", help="stop after the pair model")
    parser.add_argument("--first", type=int, metavar="N", help="use only the first N dialogues, in order of id")
    args = parser.parse_args(arguments)
    if args.first is not None and args.first < 1:
        parser.error(f"--first must be at least 1, not {args.first}")
    return args


def main(arguments: Sequence[str] | None = None) -> None:
    args = parse_arguments(arguments)
    try:
        with redirect_stdout(sys.stderr):
            results = run_experiment(args)
    except (kl.SetupError, OSError) as error:
        raise SystemExit(str(error)) from None
    kl.print_text(format_results(results))


if __name__ == "__main__":
    main()
