"""Hugging Face models: a loss inside the model, padding, caches and experts."""

import pytest
import torch
import transformers
from torch.nn import functional

from detection.faults import corrupt_output, make_row_transform, make_scaling
from training import TOKENS, build_sgd, generate_tokens, record_run
from verdicts import assert_diverged, assert_same

IGNORED_LABEL = -100
SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
HEAD_COUNTS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def build_decoder(config_class=transformers.LlamaConfig, attention="eager", dtype=torch.float32):
    torch.manual_seed(0)
    config = config_class(**SIZES, **HEAD_COUNTS, initializer_range=0.1)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(dtype)


def train_with_inner_loss(model, tokens=TOKENS, micro_batch_count=1):
    for micro_batch in tokens.chunk(micro_batch_count):
        (model(micro_batch, labels=micro_batch).loss / micro_batch_count).backward()
    build_sgd(model).step()


def train_with_padding(model, padding_id=0, extra_length=0, ignores_padding=True):
    mask = torch.arange(TOKENS.shape[1] + extra_length) < torch.arange(6, 14)[:, None]
    tokens = functional.pad(TOKENS, (0, extra_length)).masked_fill(~mask, padding_id)
    labels = tokens.masked_fill(~mask, IGNORED_LABEL) if ignores_padding else tokens
    model(tokens, attention_mask=mask.long(), labels=labels).loss.backward()
    build_sgd(model).step()


@pytest.fixture(scope="module")
def padded_golden(tmp_path_factory):
    return record_run(tmp_path_factory.mktemp("padded"), build_decoder(), train_with_padding)


def test_a_loss_inside_the_model_may_be_a_mean_over_a_micro_batch(record):
    target = record(build_decoder(attention="sdpa"), train_with_inner_loss, micro_batch_count=4)
    assert_same(target, record(build_decoder(), train_with_inner_loss))


@pytest.mark.parametrize("options", [{"padding_id": 7}, {"extra_length": 3}], ids=str)
def test_padding_is_ignored_in_training(record, padded_golden, options):
    assert_same(record(build_decoder(), train_with_padding, **options), padded_golden)


def test_padding_that_enters_the_loss_diverges(record, padded_golden):
    assert_diverged(record(build_decoder(), train_with_padding, ignores_padding=False), padded_golden)


def test_a_fault_in_one_token_is_found_beside_padding(record, padded_golden):
    model = build_decoder()
    corrupt_output(model.model.layers[1].mlp.up_proj, make_row_transform(make_scaling(0.9), 2))
    target = record(model, train_with_padding, padding_id=7)
    assert_diverged(target, padded_golden, module="model.layers.1.mlp.up_proj")


def test_a_returned_cache_is_compared(record):
    def record_factor(factor):
        model = build_decoder()
        forward = model.forward

        def scale_cache(tokens):
            output = forward(tokens, use_cache=True)
            output.past_key_values.layers[1].keys *= factor
            return output

        model.forward = scale_cache
        return record(model, torch.no_grad()(lambda model: model(TOKENS)))

    golden = record_factor(1)
    assert_same(record_factor(1), golden)
    assert_diverged(record_factor(1.1), golden, module="")


def test_mixtral_in_bf16_agrees_across_attention_kernels_and_shows_a_small_factor(record):
    def record_mixtral(attention, factor=None):
        model = build_decoder(transformers.MixtralConfig, attention, torch.bfloat16)
        if factor:
            corrupt_output(model.model.layers[1].self_attn.o_proj, make_scaling(factor))
        return record(model, train_with_inner_loss, tokens=generate_tokens(8, 31))

    golden = record_mixtral("eager")
    assert_same(record_mixtral("sdpa"), golden)
    assert_diverged(record_mixtral("sdpa", 1.02), golden, module="model.layers.1.self_attn.o_proj")
