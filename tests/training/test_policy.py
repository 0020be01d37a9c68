"""An attached policy is still an ordinary transformers model, and refuses by name what cannot be exact."""

import copy
import io

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from samebit.training import attach, detach, sequence_logprobs, token_logprobs

from support.models import save, tiny_gpt2, tiny_llama
from support.training import gradient_of, packed, padded, trainer_logprobs

SEQUENCES = [[(5 * length + at**2) % 200 + 1 for at in range(length)] for length in (21, 9, 34, 2)]
BATCH = padded(SEQUENCES)
IDS = torch.tensor(SEQUENCES[:1])


@pytest.fixture
def policy():
    return attach(tiny_llama(), "bfloat16")


def test_attaching_leaves_the_parameters_and_the_saved_files_and_detaching_undoes_it(tmp_path):
    model = tiny_llama(tie_word_embeddings=True)
    parameters, own = dict(model.named_parameters()), model(IDS).logits
    before = {path.name: path.read_bytes() for path in save(model, tmp_path / "before").iterdir()}
    assert attach(attach(model, "float32"), torch.bfloat16) is model
    assert not torch.equal(model(IDS).logits, own)
    assert [*map(id, model.parameters())] == [*map(id, parameters.values())]
    assert dict(model.named_parameters()).keys() == parameters.keys()
    assert {path.name: path.read_bytes() for path in save(model, tmp_path / "after").iterdir()} == before
    assert torch.equal(detach(detach(model))(IDS).logits, own)


def test_a_copy_is_attached_and_has_weights_of_its_own(policy):
    file, before = io.BytesIO(), policy(IDS).logits
    torch.save(policy, file)
    file.seek(0)
    copies = copy.deepcopy(policy), torch.load(file, weights_only=False)
    policy.load_state_dict({name: 2 * tensor for name, tensor in policy.state_dict().items()}, assign=True)
    assert not torch.equal(policy(IDS).logits, before)
    assert all(torch.equal(one(IDS).logits, before) for one in copies)
    assert all(torch.equal(detach(one)(IDS).logits, tiny_llama()(IDS).logits) for one in copies)


def test_labels_give_transformers_loss():
    labels = BATCH["input_ids"].masked_fill(BATCH["attention_mask"] == 0, -100)
    for options in {}, {"num_items_in_batch": 100}:
        theirs = tiny_llama()(**BATCH, labels=labels, **options).loss
        loss, logits = attach(tiny_llama(), "float32")(**BATCH, labels=labels, return_dict=False, **options)
        assert loss.item() == pytest.approx(theirs.item(), rel=1e-5) and logits.ndim == 3


@pytest.mark.parametrize("kept", [1, 15, 1000, torch.tensor([30, 0, 8])], ids=str)
def test_logits_to_keep_picks_from_all_logits_and_padding_has_zeros(policy, kept):
    whole = policy(**BATCH).logits
    assert torch.equal(whole.any(-1), BATCH["attention_mask"].bool())
    expected = whole[:, -kept:] if isinstance(kept, int) else whole[:, kept]
    assert torch.equal(policy(**BATCH, logits_to_keep=kept).logits, expected)


def test_it_generates_without_a_cache():
    options = {"max_new_tokens": 5, "do_sample": False, "use_cache": False}
    assert torch.equal(attach(tiny_llama(), "float32").generate(IDS, **options), tiny_llama().generate(IDS, **options))


def test_gradients_add_up_over_micro_batches(policy):
    trainer_logprobs(policy, BATCH).sum().backward()
    whole = [parameter.grad for parameter in policy.parameters()]
    policy.zero_grad()
    for sequence in SEQUENCES:
        trainer_logprobs(policy, packed([sequence])).sum().backward()
    torch.testing.assert_close([parameter.grad for parameter in policy.parameters()], whole, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_a_batch_of_nothing_but_padding_gives_every_parameter_a_gradient_of_zero(policy, fused):
    mask = torch.zeros_like(IDS)
    (sequence_logprobs(policy, IDS, mask)[0] if fused else policy(IDS, mask).logits).sum().backward()
    assert not any(parameter.grad.any() for parameter in policy.parameters())


def saved_for_backward(policy):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
        policy(**BATCH, logits_to_keep=1)
    return sum(sizes)


@pytest.mark.parametrize(
    "enable",
    [
        lambda policy: policy.gradient_checkpointing_enable({"use_reentrant": False}),
        lambda policy: policy.gradient_checkpointing_enable({"use_reentrant": True}),
        lambda policy: apply_activation_checkpointing(policy, check_fn=lambda one: one in [*policy.model.layers]),
    ],
    ids=["transformers", "reentrant", "torch"],
)
def test_checkpointing_saves_less_and_changes_no_gradient_even_after_a_frozen_embedding(policy, enable):
    policy.train().get_input_embeddings().requires_grad_(False)
    gradient, saved = gradient_of(policy, BATCH), saved_for_backward(policy)
    enable(policy)
    assert saved_for_backward(policy) < saved / 3
    assert torch.equal(gradient_of(policy, BATCH), gradient)


def test_frozen_parameters_get_no_gradient_and_the_others_the_same(policy):
    gradient_of(policy, BATCH)
    trained = {name: one.grad for name, one in policy.named_parameters() if "k_proj" in name or "1.mlp.up" in name}
    for name, parameter in policy.named_parameters():
        parameter.requires_grad_(name in trained)
    gradient_of(policy, BATCH)
    found = {name: one.grad for name, one in policy.named_parameters() if one.grad is not None}
    torch.testing.assert_close(found, trained, rtol=0, atol=0)


def test_autocast_changes_no_bit(policy):
    logprobs, gradient = trainer_logprobs(policy, BATCH), gradient_of(policy, BATCH, fused=True)
    with torch.autocast("cpu"):
        assert torch.equal(trainer_logprobs(policy, BATCH), logprobs)
        assert torch.equal(gradient_of(policy, BATCH, fused=True), gradient)


def test_torch_compile_changes_no_bit(policy):
    assert torch.equal(torch.compile(policy, backend="eager")(**BATCH).logits, policy(**BATCH).logits)


@pytest.mark.parametrize(
    ("make", "name"), [(tiny_gpt2, "drop.p is 0.1"), (lambda: tiny_llama(attention_dropout=0.2), "attention_dropout")]
)
def test_dropout_is_refused_once_it_would_apply(make, name):
    with pytest.raises(ValueError, match=name):
        attach(make().train(), "float32")
    with pytest.raises(ValueError, match=name):
        attach(make(), "float32").train()(IDS)


def with_an_adapter(model):
    model.model.layers[1].self_attn.q_proj.lora_A = torch.nn.Linear(4, 4, bias=False)
    return model


def with_neftune(model):
    model.get_input_embeddings().neftune_noise_alpha = 5  # as Trainer does, beside a hook that would not run
    return model.train()


def tiny_opt():
    sizes = {"hidden_size": 8, "ffn_dim": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 9}
    return transformers.OPTForCausalLM(transformers.OPTConfig(**sizes))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda _: attach(tiny_opt(), "float32"), "OPTForCausalLM is not supported"),
        (lambda _: attach(tiny_llama(hidden_act="relu"), "float32"), "hidden_act"),
        (lambda _: attach(tiny_llama().model, "float32"), "no lm_head.weight"),
        (lambda _: attach(torch.nn.Linear(2, 2), "float32"), "must be a transformers model"),
        (lambda policy: attach(torch.nn.ModuleList([tiny_llama(), policy]), "float32"), "ModuleList holds 2"),
        (lambda _: attach(tiny_llama(), "auto"), "dtype must be the server's"),
        (lambda _: attach(tiny_llama(), "float16")(IDS), "float16 needs a GPU"),
        (lambda _: attach(with_an_adapter(tiny_llama()), "float32"), "q_proj.lora_A.weight .* adapter"),
        (lambda _: sequence_logprobs(tiny_llama(), IDS), "call attach"),
        (lambda policy: with_an_adapter(policy)(IDS), "q_proj.lora_A.weight .* adapter"),
        (lambda policy: (policy.resize_token_embeddings(999, mean_resizing=False), policy(IDS)), "attach it again"),
        (lambda policy: with_neftune(policy)(IDS), "embed_tokens.neftune_noise_alpha is 5"),
        (lambda policy: policy.model(IDS), "backbone"),
        (lambda policy: copy.deepcopy(policy).model(IDS), "backbone"),
        (lambda _: attach(tiny_gpt2(), "float32").transformer(IDS), "backbone"),
        (lambda policy: policy.to("meta")(IDS), "embed_tokens.weight is on meta, but input_ids are on cpu"),
        (
            lambda policy: torch.autograd.grad(policy(IDS).logits.sum(), policy.lm_head.weight, create_graph=True),
            "create_graph",
        ),
        (lambda policy: policy(inputs_embeds=torch.zeros(1, 2, 72)), "inputs_embeds"),
        (lambda policy: policy(IDS, output_hidden_states=True), "output_hidden_states"),
        (lambda policy: policy(IDS, output_routed_experts=True), "not a mixture of experts"),
        (lambda policy: policy(IDS, cu_seq_lens_q=torch.tensor([0, 9, 21])), "pack by position_ids"),
        (lambda policy: policy.generate(IDS, max_new_tokens=2), "use_cache=False"),
        (lambda policy: policy(IDS[:, -1:], cache_position=torch.tensor([20])), "use_cache=False"),
        (lambda policy: policy(IDS[0]), r"\[batch, length\]"),
        (lambda policy: policy(-IDS), "input_ids has -106"),
        (lambda policy: policy(IDS.repeat(1, 13)), "273 tokens, but the model has 256"),
        (lambda policy: policy(IDS, IDS), "attention_mask must be ones and zeros"),
        (lambda policy: policy(IDS, torch.ones(1, 1, 21, 21)), "attention_mask must be"),
        (lambda policy: policy(**padded(SEQUENCES, "left"), position_ids=torch.arange(34)[None]), "count each"),
        (lambda policy: policy(IDS[0, :20].view(2, 10), None, torch.arange(20).view(2, 10)), "count each"),
        (lambda policy: sequence_logprobs(policy, IDS, logits_to_keep=21), "20 ids follow"),
        (lambda policy: token_logprobs(policy(IDS).logits.bfloat16(), IDS), "logits are torch.bfloat16"),
        (lambda policy: token_logprobs(policy(IDS).logits, IDS[:, 1:]), r"shape \[1, 21\]"),
        (lambda policy: token_logprobs(policy(IDS).logits, IDS * 0 - 100), "ids has -100"),
        (lambda policy: token_logprobs(policy(IDS).logits, IDS, -1), "temperature"),
    ],
)
def test_a_refusal_names_its_cause(policy, use, message):
    with pytest.raises(ValueError, match=message):
        use(policy)
