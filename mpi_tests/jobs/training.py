"""The default job, of which the tests record variants."""

import torch

from detection.models import CLASS_COUNT, ModelConfig, build_model, compute_loss
from rankdiff_record import Recorder

LEARNING_RATE = 0.1


def generate_tokens(sample_count, token_count):
    """Each sample has one more token, for the last label."""
    return torch.randint(CLASS_COUNT, (sample_count, token_count + 1), generator=torch.Generator().manual_seed(1))


TOKENS = generate_tokens(8, 12)


def build_network(**options):
    return build_model(ModelConfig(**options))


def build_sgd(model):
    return torch.optim.SGD(model.parameters(), LEARNING_RATE)


def compute_batch_loss(model, tokens=TOKENS):
    return compute_loss(model(tokens[:, :-1]), tokens[:, 1:])


def train_step(model, tokens=TOKENS, optimizer=None, micro_batch_count=1, loss_factor=1, process_gradients=None):
    model.zero_grad()
    for micro_batch in tokens.chunk(micro_batch_count):
        (compute_batch_loss(model, micro_batch) * loss_factor / micro_batch_count).backward()
    if process_gradients:
        process_gradients(model)
    (optimizer or build_sgd(model)).step()


@torch.no_grad()
def run_inference(model, inputs=TOKENS[:, :-1]):
    model(inputs)


def scale_gradients(model, factor):
    for parameter in model.parameters():
        parameter.grad.mul_(factor)


def record_run(directory, model, run_step=train_step, *, step_count=1, modules=None, perturb=False, **step_options):
    """Records run_step(model, **step_options), and returns `directory`."""
    recorder = Recorder(directory, model, modules=modules, perturb=perturb)
    for _ in range(step_count):
        with recorder.step():
            run_step(model, **step_options)
    return directory
