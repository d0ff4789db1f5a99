import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from torch.utils.flop_counter import FlopCounterMode

import kernel_lib as kl
from tools import (
    ROOT,
    bench,
    bench_gpu,
    bench_host,
    bench_model,
    bench_report,
    bench_speech,
    count_work,
    random_contest,
    score,
)


@pytest.fixture
def scorer(byte_lm):
    runtime = kl.Runtime.select("cpu", torch.float32)
    model, tokenizer = kl.load_pretrained(kl.LM_KIND, byte_lm, runtime)
    return kl.Scorer(model, tokenizer, runtime)


def test_benchmark_writes_its_tables_and_resumes(tmp_path, text_split, byte_lm, whisper_tiny, monkeypatch):
    options = ["--quick", "--label", "A | B {0}", "--parts", "order", "--into", tmp_path / "b"]
    inputs = ["--test", text_split, "--lm", byte_lm, "--asr", whisper_tiny]
    monkeypatch.setattr(sys, "argv", ["bench", *map(str, options + inputs)])
    bench.main()
    report_path = tmp_path / "b-quick/timing_report.md"
    report = report_path.read_text("utf-8")
    (work_directory,) = tmp_path.glob("b-quick/A-*")
    outputs = list(work_directory.glob("*.json"))
    assert len(outputs) == 2
    for output in outputs:
        assert score.format_mean(score.score_items(work_directory / "split", output)) in report
    assert "start-up" in report
    assert (report_path.parent / bench_report.PLOT_PATH).is_file()

    edited_report = f"Before\n{report}After\n"
    report_path.write_text(edited_report, "utf-8")
    monkeypatch.setattr(bench, "measure_process", lambda *_: pytest.fail("measured again"))
    bench.main()
    assert report_path.read_text("utf-8") == edited_report


def test_failed_process_is_not_recorded_as_a_time(tmp_path):
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        bench.measure_process(["-c", "1 / 0"], tmp_path / "log")


def test_word_errors_are_counted_per_recording(tmp_path, recorder, whisper_tiny):
    recorder("Good morning.", 0, tmp_path / "a.wav")
    rows = [{"file": "a.wav", "text": text} for text in ("good morning", "Good evening, Anna!")]
    metrics = bench_speech.measure_recognizer(tmp_path, rows[:1], whisper_tiny, "ours")
    assert metrics["errors"] == [0]
    assert metrics["words"] == 2
    assert bench_speech.measure_recognizer(tmp_path, rows, whisper_tiny, "generate")["errors"] == [0, 2]


def test_typography_is_not_a_word_error():
    assert bench_speech.count_word_errors("It's a naive cafe.", "It\u2019s a na\u00efve cafe\u0301!") == 0


def test_index_is_read_by_column_name_and_a_quote_does_not_join_lines(tmp_path):
    (tmp_path / "a.wav").touch()
    (tmp_path / "index.tsv").write_bytes(b'\xef\xbb\xbfFile\tid\t Text\r\n\t\t\r\na.wav\t1\t"Hi\r\n"a.wav"\t2\tBye\r\n')
    rows = bench_speech.read_index(tmp_path / "index.tsv", bench_speech.TEXT_COLUMNS)
    assert rows == [{"file": "a.wav", "text": "Hi"}, {"file": "a.wav", "text": "Bye"}]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("file,text\na.wav,Hi\n", "tab-separated header"),
        ("file\ttext\n", "and then rows"),
        ("file\ttext\na.wav\n", "Line 2 .* no value in the column text"),
        ("file\ttext\na.wav\tHi\tthere\n", "Line 2 .* more cells"),
        ("file\ttext\na.wav\tHi\nb.wav\tBye\n", r"Line 3 .* 'b\.wav', which does not exist"),
    ],
)
def test_invalid_index_is_refused(tmp_path, text, expected_message):
    (tmp_path / "a.wav").touch()
    (tmp_path / "index.tsv").write_text(text)
    with pytest.raises(SystemExit, match=expected_message):
        bench_speech.read_index(tmp_path / "index.tsv", bench_speech.TEXT_COLUMNS)


def test_useful_flop_agrees_with_torchs_count_of_matrix_products(scorer, text_split):
    with FlopCounterMode(display=False) as counter:
        metrics = bench_model.measure_stages(scorer, kl.read_split(text_split)[:1])
    product_flop = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert all(stage["flop"] > 0 for stage in metrics.values())
    assert 0.8 * product_flop < sum(stage["flop"] for stage in metrics.values()) <= product_flop


def test_random_models_have_the_real_parameter_counts():
    with torch.device("meta"):
        assert random_contest.create_random_whisper(narrow=False).base_model.num_parameters() == 241_734_912
        assert random_contest.create_random_qwen(narrow=False).base_model.num_parameters() == 494_032_768


def test_random_split_has_the_contests_turn_duration_and_links_its_files(tmp_path):
    random_contest.write_random_split(tmp_path / "test", 30, seed=0)
    paths = list(tmp_path.glob("test/*/*.wav"))
    assert np.median([soundfile.info(path).duration for path in paths]) == pytest.approx(2.8, 0.2)
    assert all(path.stat().st_nlink > 1 for path in paths)


def run_gpu_benchmark(directory, *arguments):
    """Run the benchmark without the packages that a GPU image may lack. Return the process and its records."""
    for name in ("piper_tts", "papermill", "nbformat"):
        (directory / f"{name}.py").write_text("raise ModuleNotFoundError")
    python_path = os.pathsep.join([str(directory), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "tools.bench_gpu", "--small", "--into", directory, *arguments]
    environment = os.environ | {"PYTHONPATH": python_path}
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    records = bench_gpu.read_records(directory / "stages.jsonl")
    return process, {(record["job"], record["stage"]): record for record in records}


def test_gpu_benchmark_jobs_reach_their_last_stage(tmp_path):
    options = ["--train-dialogues", "2", "--order-config", "validation_size=1", "--recipe-epochs", "8"]
    options += ["--shazam-config", "hidden_dim=64, max_steps=20, max_rounds=1"]
    process, records = run_gpu_benchmark(tmp_path, *options, "--jobs", *bench_gpu.JOBS)
    assert process.returncode == 0, process.stderr
    assert records["order", "result"]["note"].startswith("2 of 2 dialogues searched")
    assert records["order-recipe", "result"]["note"].startswith("1 of 1 dialogues ordered")
    assert "from self-training" in records["shazam", "result"]["note"]
    for job in ("shazam", "shazam-recipe"):
        accuracy = re.match(r"Accuracy (\S+) .* on 5 samples", records[job, "result"]["note"])[1]
        assert float(accuracy) > 15  # Chance is 5.

    assert ("start-up", "import torch") in records
    expected_factors = {
        ("order", "fine-tuning"): 1_287,
        ("order-recipe", "ordering"): 100,
        ("shazam-recipe", "towers"): 5,
    }
    for key, factor in expected_factors.items():
        assert records[key]["extrapolated_seconds"] / factor == pytest.approx(records[key]["seconds"], abs=1e-3)
        assert records[key]["note"].startswith("extrapolated from")
    assert "| Find the Order | fine-tuning |" in (tmp_path / "summary.md").read_text("utf-8")


def test_failed_gpu_benchmark_job_keeps_its_stages_and_the_next_job_runs(tmp_path):
    process, records = run_gpu_benchmark(tmp_path, "--shazam-config", "unknown=1", "--jobs", "shazam", "shazam-recipe")
    assert process.returncode == 1
    assert process.stderr.endswith("These jobs failed: shazam.\n")
    assert {("shazam", "building inputs"), ("shazam", "failure"), ("shazam-recipe", "result")} <= records.keys()


def test_stage_is_in_the_file_as_soon_as_it_ends(tmp_path):
    budget = bench_gpu.create_budget(math.inf, bench_gpu.StageRecorder(tmp_path / "stages.jsonl"))
    with budget.record_span("search"):
        pass
    assert [record["stage"] for record in bench_gpu.read_records(tmp_path / "stages.jsonl")] == ["search"]


def test_launches_and_syncs_do_not_grow_with_the_dialogues_in_a_batch(scorer, text_split):
    dialogue = kl.read_split(text_split)[0]
    model = kl.OrderModel(scorer)
    config = kl.OrderConfig(lm_batch_tokens=2**20)
    counter = count_work.OperationCounter()
    budget = count_work.CountingBudget(counter)
    for stage, dialogue_count in {"one": 1, "eight": 8}.items():
        with budget.record_span(stage):
            pair_results = kl.run_pair_model([dialogue] * dialogue_count, model, config, budget)
            kl.run_search([(result, 4) for result in pair_results], model, config, budget)
    assert counter.counts["eight"]["launches"] < 1.2 * counter.counts["one"]["launches"]
    assert 0 < counter.counts["eight"]["syncs"] == counter.counts["one"]["syncs"] <= 4 + dialogue.turn_count


def test_narrow_model_is_charged_the_real_models_flop():
    counter = count_work.OperationCounter()
    model, _ = count_work.CountingModels(counter).create_model(kl.LM_KIND)
    with counter.count_stage("forward"):
        model(torch.zeros(1, 3, dtype=torch.int64))
    assert counter.counts["forward"]["flop"] == pytest.approx(2 * 3 * 494_032_768, 1e-3)


def test_count_work_prints_a_row_for_each_stage_of_each_job(monkeypatch, capsys):
    options = ["--tests", "1", "--train-dialogues", "0", "--recipe-dialogues", "1", "--pairs", "512", "--samples", "3"]
    options += ["--shazam-config", "hidden_dim=16, max_steps=2, max_rounds=0"]
    monkeypatch.setattr(sys, "argv", ["count_work", *options, "--jobs", *count_work.JOB_NAMES])
    count_work.main()
    output = capsys.readouterr().out
    for stage in ("speech recognition", "pair scores", "search", "recipe, speech recognition", "recipe, ordering"):
        assert re.search(rf"^\| {stage} \| [\d,]+ \| [1-9][\d,]* \| [1-9]", output, re.MULTILINE)
    for method in ("ours", "recipe"):
        assert re.search(rf"^\| {method} \| towers \| [1-9]", output, re.MULTILINE)


def test_host_benchmark_reads_the_audio_and_searches_every_dialogue(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bench_host", "--test-dialogues", "2", "--train-dialogues", "0"])
    bench_host.main()
    output = capsys.readouterr().out
    assert "speech recognition" in output
    assert "prefix 0, pairs 0, search 2" in output
