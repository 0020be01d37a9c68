"""lm-eval's local-completions against a real server, beside its own transformers back end."""

import json
import os
import subprocess
import sys

import pytest

from support.models import SMOL
from support.server import launch

pytestmark = pytest.mark.slow

QUESTIONS = [
    ("What is the capital of France?", ["Paris", "Lyon", "the Atlantic Ocean", "Rome"]),
    ("What causes the tides?", ["The pull of the Moon", "Wind", "Whales", "The salt in the water"]),
    ("What is 7 times 8?", ["56", "54", "78", "fifteen"]),
    ("Which of these is a mammal?", ["A dolphin", "A shark", "A crab", "An eel"]),
    ("Which sign stands for the euro?", ["€", "£", "¥", "🌊"]),
    ("What does ice become when it melts?", ["Water", "Stone", "Steam, at once", "Café au lait"]),
    ("Which planet is the largest?", ["Jupiter", "Mars", "Mercury", "The Earth"]),
    ("How many legs has a spider?", ["Eight", "Six", "Four", "One hundred"]),
]


def evaluate(folder, name, back_end, batch_size=1, **arguments):
    """For each question and choice, the log-likelihood and whether it is the greedy continuation."""
    command = [sys.executable, "-m", "lm_eval", "--tasks", "quiz", "--include_path", folder, "--num_fewshot", "2"]
    command += ["--model", back_end, "--model_args", ",".join(f"{key}={value}" for key, value in arguments.items())]
    command += ["--batch_size", str(batch_size), "--device", "cpu", "--log_samples", "--output_path", folder / name]
    subprocess.run(command, check=True, cwd=folder, env=os.environ | {"HF_DATASETS_CACHE": str(folder / "cache")})
    [samples] = (folder / name).rglob("samples_*.jsonl")
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])
    return [(float(likelihood), greedy) for row in rows for likelihood, greedy in row["filtered_resps"]]


def test_log_likelihoods_match_transformers_and_do_not_depend_on_concurrency(tmp_path):
    data = tmp_path / "quiz.jsonl"
    data.write_text("\n".join(json.dumps({"question": q, "choices": choices, "label": 0}) for q, choices in QUESTIONS))
    task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    task |= {"test_split": "test", "fewshot_split": "test", "output_type": "multiple_choice"}
    task |= {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices", "doc_to_target": "label"}
    (tmp_path / "quiz.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "acc"}]}))

    reference = evaluate(tmp_path, "hf", "hf", pretrained=SMOL, dtype="float32")
    with launch(SMOL, "--dtype", "float32") as server:
        served = {"model": SMOL, "base_url": f"{server.url}/v1/completions", "max_retries": 1}
        crowded = evaluate(tmp_path, "crowded", "local-completions", **served, num_concurrent=8, batch_size=3)
        alone = evaluate(tmp_path, "alone", "local-completions", **served, num_concurrent=1)
    assert alone == crowded and len(alone) == 32
    assert [value for value, _ in alone] == pytest.approx([value for value, _ in reference], abs=1e-2)
    assert [greedy for _, greedy in alone] == [greedy for _, greedy in reference]
    assert len({greedy for _, greedy in alone}) == 2
