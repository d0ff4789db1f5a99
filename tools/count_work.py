"""Count each task's arithmetic, kernel launches and host syncs with a GPU's batches, and project its time there.

It runs on a CPU. Find the Order uses narrow models that have the real layers; each row through a linear layer is
charged at the real layer's size, and attention's own products, a few percent more, are left out. Video Shazam uses
narrow embeddings and counts launches and syncs only.
"""

import argparse
import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kernel_lib as kl
from tools import make_shazam_data, random_contest, shazam_recipe
from tools.random_contest import TEST_DIALOGUE_COUNT, TRAIN_DIALOGUE_COUNT
from tools.tables import Row, format_table

PEAK_FLOPS = {"T4": 65e12, "H200 slice": 989e12 / 8}  # Dense 16-bit. A one-seventh slice has an eighth of the cores.
ASSUMED_EFFICIENCY = 1 / 3  # The fraction of that peak.
ASSUMED_LAUNCH_SECONDS = 15e-6  # The host's time for each operation.
FREE_OPERATIONS = ("_unsafe_view", "empty", "new_empty")
SYNC_OPERATIONS = ("_local_scalar_dense", "item", "is_nonzero", "nonzero")
UNCOUNTED_SPANS = ("building inputs", "loading models", "warm-up")
NARROW_EMBEDDING_DIM = 128
JOB_NAMES = ("order", "order-recipe", "shazam", "shazam-recipe")


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


class OperationCounter(TorchDispatchMode):
    """An operation that is not a view is a launch. A sync gives the host a tensor, a value or a shape."""

    def __init__(self) -> None:
        super().__init__()
        self.stage = ""
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)  # By stage: flop, launches, syncs, tokens.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        result = func(*args, **kwargs or {})
        # A cast or a reshape is declared as a view, but copies when it must.
        is_view = func.is_view and (not torch.is_tensor(result) or shares_storage(result, args[0]))
        self.counts[self.stage]["launches"] += not (is_view or name in FREE_OPERATIONS)
        self.counts[self.stage]["syncs"] += name in SYNC_OPERATIONS
        return result

    def count_linear_layer(self, weight_count: int, inputs: torch.Tensor) -> None:
        pass_count = 2 if self.stage == "fine-tuning" else 1  # Frozen weights need no gradient of their own.
        row_count = inputs.shape[:-1].numel()
        self.counts[self.stage]["flop"] += 2 * weight_count * row_count * pass_count

    @contextmanager
    def count_stage(self, stage: str) -> Iterator[None]:
        def count_copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
            self.counts[stage]["syncs"] += 1
            return tensor

        self.stage = stage
        try:
            with self, patch.object(torch.Tensor, "cpu", count_copy_to_host):  # On a CPU, it dispatches nothing.
                yield
        finally:
            self.stage = ""


class CountingBudget(kl.Budget):
    """An unlimited budget whose spans are the stages of `counter`."""

    def __init__(self, counter: OperationCounter) -> None:
        super().__init__(math.inf)
        self.counter = counter

    @contextmanager
    def record_span(self, name: str) -> Iterator[None]:
        with super().record_span(name):
            if name in UNCOUNTED_SPANS:
                yield
            else:
                with self.counter.count_stage(name):
                    yield


class CountingModels(random_contest.RandomModels):
    """Narrow models whose linear layers report the FLOP of the real layers to `counter`."""

    def __init__(self, counter: OperationCounter) -> None:
        super().__init__(narrow=True, device="cpu")
        self.counter = counter

    def create_model(self, kind: kl.ModelKind) -> tuple[Any, Any]:
        model, tokenizer = super().create_model(kind)
        with torch.device("meta"):
            real_model = random_contest.MODEL_FACTORIES[kind](narrow=False)

        # A closure, because a copy of the model would also copy the counter of a bound method.
        def count_rows(weight_count: int, _layer: Any, inputs: tuple[torch.Tensor]) -> None:
            self.counter.count_linear_layer(weight_count, inputs[0])

        def count_tokens(_layer: Any, inputs: tuple[torch.Tensor]) -> None:
            self.counter.counts[self.counter.stage]["tokens"] += inputs[0].numel()

        model.get_input_embeddings().register_forward_pre_hook(count_tokens)
        for name, layer in real_model.named_modules():
            if isinstance(layer, torch.nn.Linear):
                model.get_submodule(name).register_forward_pre_hook(partial(count_rows, layer.weight.numel()))
        return model, tokenizer


def format_order_row(stage: str, counts: Counter[str], counted_dialogues: int, contest_dialogues: int) -> Row:
    flop = counts["flop"] / counted_dialogues
    launches = counts["launches"] / counted_dialogues
    syncs = counts["syncs"] / counted_dialogues
    cells = [stage, f"{contest_dialogues:,}", f"{flop / 1e9:,.0f}", f"{launches:,.0f}", f"{syncs:.1f}"]
    cells.append(f"{1000 * counts['launches'] / max(1, counts['tokens']):,.0f}")
    for peak_flops in PEAK_FLOPS.values():
        dialogue_seconds = flop / (ASSUMED_EFFICIENCY * peak_flops) + launches * ASSUMED_LAUNCH_SECONDS
        cells.append(f"{contest_dialogues * dialogue_seconds:.0f}")
    return cells


def count_order(directory: Path, test_count: int, train_count: int, config: kl.OrderConfig) -> list[Row]:
    counter = OperationCounter()
    models = CountingModels(counter)
    # One epoch is counted, and the narrow prior leaves only the untuned model in the ensemble.
    counted_config = config.override({"epoch_count": 1, "adapter_count": 1, "ensemble_prior_std": 1e-3})
    random_contest.run_order_stages(directory, test_count, train_count, models, CountingBudget(counter), counted_config)
    sizes = random_contest.count_stage_dialogues(test_count, train_count, config.validation_size)
    contest_sizes = random_contest.count_stage_dialogues(
        TEST_DIALOGUE_COUNT, TRAIN_DIALOGUE_COUNT, config.validation_size
    )
    # The projection assumes that both models have weight, so each scores the pairs again and each is searched.
    sizes["pair scores"] *= 2 if models.adapter else 1
    contest_sizes["pair scores"] *= 3
    contest_sizes["search"] *= 2
    contest_sizes["fine-tuning"] *= config.epoch_count * config.adapter_count
    sizes["validation"] *= 2
    contest_sizes["validation"] *= 2
    return [
        format_order_row(stage, counter.counts[stage], size, contest_sizes[stage])
        for stage, size in sizes.items()
        if stage in counter.counts
    ]


def count_order_recipe(directory: Path, dialogue_count: int) -> list[Row]:
    counter = OperationCounter()
    random_contest.write_random_split(directory / "recipe_test", dialogue_count, seed=0)
    dialogues = kl.read_split(directory / "recipe_test")
    random_contest.run_order_recipe(dialogues, CountingModels(counter), CountingBudget(counter))
    return [
        format_order_row(f"recipe, {stage}", counter.counts[stage], dialogue_count, TEST_DIALOGUE_COUNT)
        for stage in ("speech recognition", "ordering")
    ]


def write_narrow_embeddings(directory: Path, pair_count: int, sample_count: int) -> None:
    rng = np.random.default_rng(1)
    audio, video, source = make_shazam_data.simulate(pair_count + sample_count * make_shazam_data.SAMPLE_SIZE, rng)
    clips = (audio[:, :NARROW_EMBEDDING_DIM], video[:, :NARROW_EMBEDDING_DIM], source)
    make_shazam_data.write_contest_files(directory, clips, pair_count, sample_count, rng)


def format_shazam_rows(method: str, counts_by_stage: dict[str, Counter[str]]) -> list[Row]:
    total: Counter[str] = sum(counts_by_stage.values(), Counter())
    rows: list[Row] = []
    for stage, counts in {**counts_by_stage, "in all": total}.items():
        launch_seconds = counts["launches"] * ASSUMED_LAUNCH_SECONDS
        rows.append((method, stage, f"{counts['launches']:,}", f"{counts['syncs']:,}", f"{launch_seconds:.1f}"))
    return rows


def count_shazam(directory: Path, config: kl.ShazamConfig) -> list[Row]:
    counter = OperationCounter()
    budget = CountingBudget(counter)
    run = kl.ShazamRun(
        directory / "train.pkl", directory / "test.pkl", output=None, budget=budget, config=config, device="cpu"
    )
    run.train()
    run.self_train()
    return format_shazam_rows("ours", counter.counts)


def count_shazam_recipe(directory: Path) -> list[Row]:
    """Count one epoch, with the optimizer that torch selects on a GPU, and scale it to all epochs."""
    counter = OperationCounter()
    shazam_recipe.solve_samples(directory, directory / "recipe.csv", 1, counter.count_stage, foreach=True)
    counter.counts["towers"]["launches"] *= shazam_recipe.EPOCH_COUNT
    counter.counts["towers"]["syncs"] = 0  # AdamW reads only its step counts, which it keeps on the host.
    return format_shazam_rows("recipe", counter.counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOB_NAMES, default=["order"])
    parser.add_argument("--tests", type=int, default=TEST_DIALOGUE_COUNT, help="test dialogues")
    parser.add_argument("--train-dialogues", type=int, default=112, help="at least 2 * validation_size")
    parser.add_argument("--recipe-dialogues", type=int, default=8)
    parser.add_argument("--pairs", type=int, default=make_shazam_data.TRAIN_PAIR_COUNT)
    parser.add_argument("--samples", type=int, default=make_shazam_data.TEST_SAMPLE_COUNT)
    parser.add_argument("--order-config", help="fields of OrderConfig, as 'name=value, name=value'")
    parser.add_argument("--shazam-config", help="fields of ShazamConfig, likewise")
    args = parser.parse_args()
    try:
        order_config = kl.OrderConfig.parse(args.order_config).override({"batch_scale": kl.MAX_BATCH_SCALE})
        shazam_config = kl.ShazamConfig.parse(args.shazam_config).override({"batch_scale": kl.MAX_BATCH_SCALE})
    except kl.SetupError as error:
        raise SystemExit(str(error)) from None

    order_rows = []
    shazam_rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        if "order" in args.jobs:
            order_rows += count_order(directory, args.tests, args.train_dialogues, order_config)
        if "order-recipe" in args.jobs:
            order_rows += count_order_recipe(directory, args.recipe_dialogues)
        if "shazam" in args.jobs or "shazam-recipe" in args.jobs:
            write_narrow_embeddings(directory, args.pairs, args.samples)
        if "shazam" in args.jobs:
            shazam_rows += count_shazam(directory, shazam_config)
        if "shazam-recipe" in args.jobs:
            shazam_rows += count_shazam_recipe(directory)
    if order_rows:
        column_names = ["Stage", "Dialogues", "GFLOP each", "Launches each", "Syncs each", "Launches per 1,000 tokens"]
        print(format_table([*column_names, *(f"Projected s, {gpu}" for gpu in PEAK_FLOPS)], order_rows), end="\n\n")
    if shazam_rows:
        print(format_table(["Video Shazam", "Stage", "Launches", "Syncs", "Projected s of launches"], shazam_rows))


if __name__ == "__main__":
    main()
