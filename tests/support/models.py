"""Real models and small random ones, run in this process on the real scheduler and kernels."""

import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from samebit.base.generation import GenerationParams
from samebit.config.settings import Settings
from samebit.engine import prepare_model
from samebit.kernels.cpu.backend import runnable_builds
from samebit.protocol.messages import Command, CommandResult, Generate, Prefilled, Sampled
from samebit.scheduler.devices import open_device
from samebit.scheduler.runner.runner import ModelRunner
from samebit.scheduler.scheduler import Scheduler

from support.toy_tokenizers import EOS, TOY, VOCAB_SIZE

# On Intel CPUs, torch's first cosine is now and then 1e-4 off if threads share it. That would be a model's RoPE.
torch.ones(1).cos()

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
FILE = "model.safetensors"

BUILDS = runnable_builds()

PASSAGE = (
    "The tide had been out for two hours when the survey party reached the edge of the salt marsh. They carried a "
    "level, a staff, 40 metres of tape and a notebook whose pages had swollen with damp. Their task was simple to "
    "state: find out whether the marsh was rising as fast as the sea. Every spring since 1987, someone had pushed a "
    "steel rod into the same mud and written down a number. Most years it grew by three millimetres; after the storm "
    "of 2013 it grew by eleven. “It isn't much,” said the oldest of them, “but it adds up.”\n\n"
    "def mean_rise(readings):\n    return sum(b - a for a, b in zip(readings, readings[1:])) / (len(readings) - 1)\n\n"
    "In the café afterwards, over tea that cost €2.50 a cup, they argued about what the figures meant. Sediment comes "
    "from the river, and the river had been dammed. Roots bind the mud, and geese eat the roots. Nobody could say "
    "which mattered more, so they agreed to come back in the autumn and measure it all again. 潮が満ちてきた。🌊"
)


def tiny_llama(family="llama", **overrides):
    sizes = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 6, "num_key_value_heads": 2}
    options = sizes | {"head_dim": 20, "num_hidden_layers": 2, "max_position_embeddings": 256, "eos_token_id": EOS}
    return randomised(transformers.AutoConfig.for_model(family, **{"vocab_size": VOCAB_SIZE} | options | overrides))


# Each of these has the head size and the group ratio of the model that it names.
def tiny_mistral(**overrides):
    """Mistral-7B."""
    return tiny_llama("mistral", **_heads(8, 2, 128) | {"sliding_window": 37} | overrides)


def tiny_qwen2(**overrides):
    """Qwen2.5-0.5B."""
    return tiny_llama("qwen2", **_heads(14, 2, 64) | overrides)


def tiny_qwen3(**overrides):
    """Qwen3-0.6B."""
    return tiny_llama("qwen3", **_heads(4, 2, 128) | overrides)


def _heads(heads, kv_heads, head_size):
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_size}


def tiny_gpt2(**overrides):
    options = {"n_embd": 36, "n_head": 3, "n_layer": 2, "n_positions": 256, "bos_token_id": EOS, "eos_token_id": EOS}
    return randomised(transformers.GPT2Config(vocab_size=VOCAB_SIZE, **options | overrides))


def randomised(config, kind=transformers.AutoModelForCausalLM, **options):
    """Large weights, biases and norm scales, so that a mistake in any of them shows in the logprobs."""
    torch.manual_seed(0)
    model = kind.from_config(config, **options).eval()
    with torch.no_grad():
        for tensor in stored_tensors(model).values():
            tensor += 0.15 * torch.randn_like(tensor)
    return model


def stored_tensors(model):
    """Its parameters, and the buffers that a checkpoint has too."""
    stored = model.state_dict()
    return dict(model.named_parameters()) | {name: buffer for name, buffer in model.named_buffers() if name in stored}


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    transformers.PreTrainedTokenizerFast(tokenizer_object=TOY, eos_token="<eos>").save_pretrained(folder)
    return folder


def trained(source, folder, seed):
    """A copy of the checkpoint in which every tensor has changed."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(FILE, "onnx", "runs"))
    generator = torch.Generator().manual_seed(seed)
    tensors = load_file(source / FILE)
    for tensor in tensors.values():
        tensor += 0.01 * torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype)
    save_file(tensors, folder / FILE, {"format": "pt"})
    return folder


def load(model_path, **settings):
    settings = Settings(model_path=str(model_path), **{"max_total_tokens": 2048} | settings)
    config = prepare_model(settings)
    return Scheduler(ModelRunner(config, settings, open_device(settings, config)), settings)


def run(scheduler, tokens, **params):
    """The results for the prompt's tokens, and for the output's."""
    params = GenerationParams(**{"max_tokens": 0, "prompt_logprobs": 0, "logprobs": 0} | params)
    messages = scheduler.step([Generate(0, (tuple(tokens),), params, seeds=(0,))])
    while not scheduler.idle:
        messages += scheduler.step([])
    [scores] = [message.scores for message in messages if isinstance(message, Prefilled)]
    return list(scores), [message.result for message in messages if isinstance(message, Sampled)]


def carry_out(scheduler, action):
    messages = scheduler.step([Command(0, action)])
    while not scheduler.idle:
        messages += scheduler.step([])
    [done] = [message for message in messages if isinstance(message, CommandResult)]
    return done


def reference_logprobs(model, tokens):
    """Row i is the distribution of token i + 1, by transformers."""
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, :-1].double().log_softmax(-1)


def errors(results, reference):
    """How far each logprob and alternative of results[1:] lies from the reference."""
    rows = zip(results[1:], reference, strict=True)
    return torch.tensor(
        [
            abs(value - row[t])
            for result, row in rows
            for t, value in [(result.token, result.logprob), *result.alternatives]
        ]
    )
