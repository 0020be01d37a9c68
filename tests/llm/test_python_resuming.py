"""`resume_token_ids` in the Python engine."""

import pytest

from samebit import LLM, SamplingParams, StructuredOutputsParams, training_sample

from support.models import save, tiny_llama


def check_every_cut(llm, prompt, **fields):
    [calm] = llm.generate(prompt, SamplingParams(**fields), use_tqdm=False)
    [choice] = calm.outputs
    cuts = range(1, len(choice.token_ids))
    before = llm.generate([prompt] * len(cuts), [SamplingParams(**fields | {"max_tokens": cut}) for cut in cuts])
    again = [SamplingParams(**fields, resume_token_ids=one.outputs[0].token_ids) for one in before]
    for first, second in zip(before, llm.generate([prompt] * len(cuts), again, use_tqdm=False), strict=True):
        [cut], [rest] = first.outputs, second.outputs
        assert (cut.token_ids + rest.token_ids, cut.logprobs + rest.logprobs) == (choice.token_ids, choice.logprobs)
        assert (cut.text + rest.text, rest.finish_reason) == (choice.text, choice.finish_reason)
        assert training_sample([first, second])["logprobs"] == training_sample([calm])["logprobs"]
    assert len(cuts) > 8


FIELDS = {"seed": 1, "max_tokens": 20, "logprobs": 1, "logprobs_mode": "processed", "frequency_penalty": 1}
FIELDS |= {"structured_outputs": StructuredOutputsParams(regex="[a-c]{6}[0-9]{30}"), "bad_words": ["aa"]}


def test_it_goes_on_from_every_position(engine):
    with LLM("toy") as llm:
        check_every_cut(llm, "Sea", **FIELDS)
        with pytest.raises(ValueError, match="resume_token_ids is an output that has already ended"):
            llm.generate("Sea", SamplingParams(max_tokens=1, resume_token_ids=[1]))


@pytest.mark.slow
def test_a_real_model_goes_on_from_every_position(tmp_path):
    with LLM(str(save(tiny_llama(), tmp_path))) as llm:
        check_every_cut(llm, "Salt marsh, " * 3, **FIELDS)
