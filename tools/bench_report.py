"""Turn the benchmark's results into the tables and the plot of timing_report.md."""

import os
import platform
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from tools.score import format_mean
from tools.tables import Row, format_table

type Result = dict[str, Any]

RECIPE = "Published recipe"
BASELINES = (RECIPE, "generate", "faster-whisper", "faster-whisper-batched")
START_MARKER = "<!-- make bench writes from here -->"
END_MARKER = "<!-- to here -->"
PLOT_PATH = "docs/score_by_budget.png"
TASK_TITLES = {"order": "Find the Order", "shazam": "Video Shazam"}
CONTEST_SECONDS = 600


def describe_machine() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    cpu_match = re.search(r"model name\s*: (.+)", cpuinfo_path.read_text()) if cpuinfo_path.exists() else None
    cores = f"{os.cpu_count()} cores of {cpu_match[1] if cpu_match else platform.processor()}"
    memory = f"{psutil.virtual_memory().total / 1e9:.0f} GB"
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "numpy", "scipy"))
    return f"{cores}, {memory}, {gpu}. Python {platform.python_version()}, {versions}."


def format_stages(result: Result) -> str:
    return ", ".join(f"{name} {seconds:.0f}" for name, seconds in result["stages"].items() if seconds >= 0.5)


def iter_task_rows(results: list[Result]) -> Iterator[Row]:
    recipe = next((result for result in results if result["method"] == RECIPE), {})
    for result in results:
        scores = np.array(result.get("scores", []))
        seconds = result["seconds"]
        is_compared = bool(recipe) and result is not recipe
        yield (
            result["method"],
            format_mean(scores) if len(scores) else "",
            format_mean(scores - recipe["scores"], "+") if is_compared and len(scores) else "",
            f"{seconds:.0f}",
            f"{recipe['seconds'] / seconds:.1f}" if is_compared else "",
            f"{CONTEST_SECONDS - seconds:.0f}",
            f"{result['peak_gb']:.1f}",
            format_stages(result),
        )


def iter_speech_rows(results: list[Result]) -> Iterator[Row]:
    ours = next((result for result in results if result["method"] == "ours"), results[0])
    our_metrics = ours["metrics"]
    # Converts a mean of errors per recording to a percentage of the words.
    scale = 100 * len(our_metrics["errors"]) / our_metrics["words"]
    for result in results:
        metrics = result["metrics"]
        errors = np.array(metrics["errors"])
        yield (
            result["method"],
            f"{scale * errors.mean():.1f}",
            "" if result is ours else format_mean(scale * (errors - our_metrics["errors"]), "+"),
            f"{metrics['seconds']:.1f}",
            f"{metrics['seconds'] / our_metrics['seconds']:.1f}",
            f"{result['seconds']:.1f}",
            f"{result['seconds'] / ours['seconds']:.1f}",
        )


def iter_model_rows(results: list[Result]) -> Iterator[Row]:
    metrics = results[0]["metrics"]
    for name, work in metrics["work"].items():
        flops = work["flop"] / work["seconds"]
        yield (
            name,
            f"{work['tokens']:,}",
            f"{work['tokens'] / work['seconds']:.0f}",
            f"{flops / 1e9:.0f}",
            f"{metrics['peak'] / 1e9:.0f}",
            f"{flops / metrics['peak']:.0%}",
        )


def iter_small_rows(results: list[Result]) -> Iterator[Row]:
    for result in results:
        yield result["method"], f"{result['seconds']:.1f}", f"{result['peak_gb']:.1f}", format_stages(result)


class Section(NamedTuple):
    title: str
    caption_template: str  # Filled in from a Result.
    header: str  # Column names, separated by "|".
    iter_rows: Callable[[list[Result]], Iterator[Row]]


TASK_HEADER = "Method|Score|Over the recipe|Seconds|Times as fast|Margin to 600 s|Peak GB|Seconds by stage"
SPEECH_HEADER = "Method|Word errors, %|Over ours|Seconds from files to text|Times ours|Seconds in all|Times ours"
MODEL_HEADER = "Work|Tokens|Tokens a second|GFLOP/s|Peak|Share of the peak"
SMALL_HEADER = "Job|Seconds|Peak GB|Seconds by stage"
SECTIONS = {
    "order": Section(TASK_TITLES["order"], "**{label}**: {asr}, {lm}, {dtype}.", TASK_HEADER, iter_task_rows),
    "shazam": Section(TASK_TITLES["shazam"], "**{label}**: {dtype}.", TASK_HEADER, iter_task_rows),
    "speech": Section("Speech recognition", "**{label}**: {asr}, {dtype}.", SPEECH_HEADER, iter_speech_rows),
    "model": Section("Language model", "**{label}**: {lm}, {dtype}.", MODEL_HEADER, iter_model_rows),
    "small": Section("The smallest jobs", "**{label}**: {asr}, {lm}, {dtype}.", SMALL_HEADER, iter_small_rows),
}


def group_results(results: list[Result], part: str) -> list[list[Result]]:
    """Group the results of `part` by their inputs. Each group has the baseline first, then the budgets in order."""
    groups = defaultdict(list)
    for result in sorted(results, key=itemgetter("end_time")):
        if result["part"] == part:
            groups[result["label"], result["dtype"]].append(result)
    return [sorted(group, key=lambda result: result.get("budget", 0)) for group in groups.values()]


def draw_scores(axes: Any, title: str, results: list[Result]) -> None:
    ours = [result for result in results if "budget" in result]
    budgets = [result["budget"] for result in ours]
    axes.plot(budgets, [np.mean(result["scores"]) for result in ours], "o-", label="Ours")
    for result in results:
        if result["method"] == RECIPE:
            axes.plot(result["seconds"], np.mean(result["scores"]), "s", color="grey", label=RECIPE)
            axes.axhline(np.mean(result["scores"]), color="grey", linestyle=":")
    axes.set(xscale="log", xlabel="budget, or the recipe's time (s)", ylabel="score")
    axes.set_xticks(budgets, map(str, budgets))
    axes.minorticks_off()
    axes.set_title(f"{title}\n{results[0]['label']}", fontsize=10, parse_math=False)
    axes.legend()


def write_plot(results: list[Result], path: Path) -> bool:
    """Plot score against budget on each task's first inputs with true answers. Return False if there are none."""
    from matplotlib.figure import Figure

    scored_results = [result for result in results if "scores" in result]
    results_by_title = {}
    for part, title in TASK_TITLES.items():
        if groups := group_results(scored_results, part):
            results_by_title[title] = groups[0]
    if not results_by_title:
        return False
    figure = Figure((4.6 * len(results_by_title), 3.2), layout="constrained")
    for index, (title, group) in enumerate(results_by_title.items(), 1):
        draw_scores(figure.add_subplot(1, len(results_by_title), index), title, group)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    return True


def format_commands(results: list[Result]) -> str:
    """Return a code block with the latest command line behind each table."""
    command_lines = {}
    for result in sorted(results, key=itemgetter("end_time")):
        command_lines[result["label"], result["dtype"], result["part"]] = result["command_line"]
    commands = dict.fromkeys(f"python -m tools.bench {command_line}" for command_line in command_lines.values())
    return "\n".join(["```sh", *commands, "```"])


def write_report(results: list[Result], path: Path) -> None:
    """Replace the text between the two markers in `path`, and keep the rest."""
    blocks = [START_MARKER, f"**Machine.** {describe_machine()}"]
    if write_plot(results, path.parent / PLOT_PATH):
        blocks.append(f"![Score against budget for each task]({PLOT_PATH})")
    for part, section in SECTIONS.items():
        groups = group_results(results, part)
        if groups:
            blocks.append(f"### {section.title}")
        for group in groups:
            blocks.append(section.caption_template.format_map(group[-1]))
            blocks.append(format_table(section.header.split("|"), section.iter_rows(group)))
    blocks += [format_commands(results), END_MARKER]
    old_text = path.read_text("utf-8") if path.exists() else ""
    text_before, _, remainder = old_text.partition(START_MARKER)
    text_after = remainder.partition(END_MARKER)[2] or "\n"
    path.write_text(text_before + "\n\n".join(blocks) + text_after, "utf-8")
