"""A real Trainer and a real generate(), where transformers is installed."""

import pytest
import torch

from rankdiff_record import Recorder
from traces import Trace, assert_tensor

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")


def build_llama():
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config)


def test_the_cache_is_an_output_of_the_outermost_call_alone(tmp_path):
    model = build_llama().eval()
    with Recorder(tmp_path, model).step():
        result = model.generate(
            torch.randint(64, (2, 9)), max_new_tokens=3, do_sample=False, return_dict_in_generate=True
        )
    trace = Trace(tmp_path)
    roots = trace.list_calls("forward", "")
    assert [call["input.input_ids"].shape for call in roots] == [[2, 9], [2, 1], [2, 1]]
    assert_tensor(roots[-1]["output.0.past_key_values.layers.1.keys"], result.past_key_values.layers[1].keys)
    assert not any("past_key_values" in name for call in trace.calls if call not in roots for name in call.slots)


def test_the_callback_records_the_trainers_steps_alike_under_checkpointing(tmp_path):
    from rankdiff_record.hugging_face import RecorderCallback

    def list_forward_slots(name, **options):
        torch.manual_seed(0)
        model, rows = build_llama(), [{"input_ids": each, "labels": each} for each in torch.randint(64, (12, 16))]
        arguments = transformers.TrainingArguments(
            tmp_path / "output",
            max_steps=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            use_cpu=True,
            report_to=[],
            save_strategy="no",
            **options,
        )
        callback = RecorderCallback(tmp_path / name, steps=[1])
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
        assert [path.name for path in (tmp_path / name).iterdir()] == ["step1"]
        trace = Trace(tmp_path / name, 1)
        assert len(trace.list_calls("loss")) == 2
        assert {"reduced_grad.weight", "final_grad.weight", "update.weight"} <= set(
            trace.get_call("update", "lm_head").slots
        )
        return [
            (call.path, call.list_slots("input"), call.list_slots("output"))
            for call in trace.list_calls("forward")
            if "layers" in call.path
        ]

    assert list_forward_slots("plain") == list_forward_slots("checkpointed", gradient_checkpointing=True)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs PyTorch 2.13")
def test_the_callback_records_a_compiled_trainer(tmp_path):
    from rankdiff_record.hugging_face import RecorderCallback

    model, token_ids = build_llama(), torch.randint(64, (1, 16))
    expected_logits = model(token_ids).logits
    options = {"torch_compile": True, "torch_compile_backend": "aot_eager", "report_to": [], "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path / "output", max_steps=1, use_cpu=True, **options)
    rows, callback = [{"input_ids": token_ids[0], "labels": token_ids[0]}], RecorderCallback(tmp_path / "run")
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
    trace = Trace(tmp_path / "run")
    assert_tensor(trace.get_call("forward", "")["output.0.logits"], expected_logits)
    assert_tensor(trace.get_call("forward", "lm_head")["output.0"], expected_logits[0])
    assert trace.get_call("backward", "model.layers.1.mlp.up_proj").forward_call.flags == 16
    assert trace.get_update("update", "lm_head.weight") is not None
