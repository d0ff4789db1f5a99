"""The same code on a GPU. These need no downloads: the weights are random and the vocabulary is bytes."""

import copy
import math

import numpy as np
import pytest
import torch
import transformers
from test_scorer import check_against_plain_passes
from test_training import check_training_learns

import kernel_lib as kl
from tools.score import score_items

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# The CPU row keeps these tests themselves working on machines without a GPU.
pytestmark = pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.bfloat16)]
    + [pytest.param("cuda", dtype, marks=requires_gpu) for dtype in (torch.float32, torch.bfloat16, torch.float16)],
)


def test_scorer_agrees_with_plain_forward_passes(tokenizer, device, dtype):
    torch.manual_seed(0)
    shape = {"hidden_size": 896, "intermediate_size": 256, "num_attention_heads": 14, "num_key_value_heads": 2}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(vocab_size=257, num_hidden_layers=2, **shape))
    check_against_plain_passes(model.to(device, dtype).eval(), tokenizer, 1e-4 if dtype == torch.float32 else 5e-3)


def test_training_lowers_the_loss(byte_lm, device, dtype):
    runtime = kl.Runtime.select(device, dtype)
    model, tokenizer = kl.load_pretrained(kl.LM_KIND, byte_lm, runtime)
    check_training_learns(kl.Scorer(model, tokenizer, runtime))


class RawOutputWhisper(kl.Whisper):
    """Returns each segment's token ids and their total log-probability in place of its text."""

    def build_transcription(self, output_ids, token_limit, sum_log_prob, no_speech_prob):
        return output_ids[:token_limit], sum_log_prob


def compute_forced_log_probs(whisper, segment, frame_count, token_ids, budget):
    """Return the distribution of each token of `token_ids`, given those before it: (tokens, vocabulary)."""
    (encoded,) = whisper.encode(whisper.compute_features([segment], frame_count))
    input_ids = torch.tensor([whisper.prompt_ids + token_ids[:-1]])
    cache = whisper.create_decoder_cache([encoded], whisper.get_output_stride(frame_count), input_ids.shape[1], budget)
    states = cache.forward_tokens(input_ids)[0, -len(token_ids) :]
    return (whisper.model.proj_out(states) + whisper.suppress_bias).log_softmax(1)


@torch.inference_mode()
def test_whisper_agrees_with_the_cpu_in_float32(tokenizer, device, dtype, unlimited_budget):
    torch.manual_seed(0)
    token_ids = {"pad_token_id": 256, "bos_token_id": 256, "eos_token_id": 256, "decoder_start_token_id": 257}
    model_config = transformers.WhisperConfig(vocab_size=260, encoder_layers=2, decoder_layers=2, **token_ids)
    model = transformers.WhisperForConditionalGeneration(model_config).eval()
    model.generation_config.no_timestamps_token_id = 259
    model.generation_config.suppress_tokens = [256]  # Each segment is decoded up to its token limit.
    config = kl.OrderConfig(frame_merge_layer=1)
    reference = RawOutputWhisper(model, tokenizer, kl.Runtime.select("cpu", torch.float32), config)
    tested_model = copy.deepcopy(model).to(device, dtype)
    tested = RawOutputWhisper(tested_model, tokenizer, kl.Runtime.select(device, dtype), config)
    segments = [np.random.default_rng(0).normal(0, 0.1, size).astype(np.float32) for size in (8_000, 20_000)]
    states = [whisper.encode(whisper.compute_features(segments, 100)).float().cpu() for whisper in (reference, tested)]
    torch.testing.assert_close(*states, atol=0.1, rtol=0.05)

    frame_counts = [80, 120]
    _, expected_embeddings = reference.transcribe_segments(segments, frame_counts, unlimited_budget)
    outputs, speaker_embeddings = tested.transcribe_segments(segments, frame_counts, unlimited_budget)
    np.testing.assert_allclose(speaker_embeddings, expected_embeddings, atol=0.02)
    # Rounding may decide a near-tie differently, so the reference scores the tokens that were chosen.
    tolerance = 2e-3 if dtype == torch.float32 else 0.03
    for segment, frame_count, (output_ids, sum_log_prob) in zip(segments, frame_counts, outputs, strict=True):
        log_probs = compute_forced_log_probs(reference, segment, frame_count, output_ids, unlimited_budget)
        chosen_log_probs = log_probs[range(len(output_ids)), output_ids]
        torch.testing.assert_close(chosen_log_probs, log_probs.amax(1), atol=tolerance, rtol=0)
        assert math.isclose(sum_log_prob, chosen_log_probs.sum(), abs_tol=tolerance * len(output_ids))


def test_video_shazam_learns(embeddings, device, dtype):
    run = kl.ShazamRun(
        embeddings / "train.pkl",
        embeddings / "test.pkl",
        output=embeddings / "out.csv",
        validate=True,
        config=kl.ShazamConfig(hidden_dim=64, batch_size=128, max_steps=100, max_rounds=1),
        device=device,
        dtype=dtype,
    )
    run.train()
    run.self_train()
    assert len(run.validate()) == 5
    assert run.last_method == "self-training"
    assert run.recovery.warnings == []
    assert (run.runtime.device.type, run.runtime.dtype) == (device, dtype)
    assert score_items(embeddings / "truth.npz", run.output).mean() > 35  # Chance is 5.
