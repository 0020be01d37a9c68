"""Requests whose responses have all that `samebit verify` needs."""

from support.requests import tokens

PROMPT = list(tokens(20))
SAMPLING = {"seed": 1, "max_tokens": 5, "ignore_eos": True, "temperature": 0.7, "n": 2}
OPENAI = SAMPLING | {"return_token_ids": True}
NATIVE = {"input_ids": PROMPT, "return_logprob": True, "return_prompt_token_ids": True}
NATIVE |= {"sampling_params": {"sampling_seed": 1, "max_new_tokens": 5, "ignore_eos": True, "temperature": 0.7}}
