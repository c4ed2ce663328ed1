"""lm-eval scores a task the same through the server as with transformers in its own process."""

import json

import pytest

from tests.support.checkpoints import SMOLLM2

# The first ending is the right one. Some are too hard for the model, so that a score can be wrong either way.
SENTENCES = [
    ("The capital of Italy is", "Rome", "Madrid", "a kind of pasta"),
    ("A spider has", "eight legs", "six legs", "wings"),
    ("The opposite of hot is", "cold", "warm", "tall"),
    ("Bees make", "honey", "milk", "paper clips"),
    ("The day after Monday is", "Tuesday", "Sunday", "Friday"),
    ("Seventeen times six is", "102", "112", "96"),
    ("The largest city in Switzerland is", "Zürich", "Geneva", "Bern"),
    ("In Chinese, hello is written", "你好", "再见", "hello"),
    ("Spelled backwards, the word stop is", "pots", "stop", "tops"),
    ("The planet closest to the Sun is", "Mercury", "Venus", "the Earth"),
    ("One, two, three,", "four", "five", "go"),
    ("The third letter of the word lamp is", "m", "a", "l"),
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "endings",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "finish": {
        "output_type": "generate_until",
        "doc_to_target": "{{endings[0]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 10, "do_sample": False},
        "filter_list": [{"name": "trim", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(directory):
    data = directory / "sentences.jsonl"
    data.write_text("\n".join(json.dumps({"start": start, "endings": endings}) for start, *endings in SENTENCES))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, task in TASKS.items():
        (directory / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "start", **source, **task}))


def test_scores_match_the_transformers_back_end(server, smollm2, run, tmp_path):
    def evaluate(back_end, arguments):
        output = tmp_path / back_end
        run(
            *("lm-eval", "run", "--model", back_end, "--model_args", arguments, "--device", "cpu"),
            *("--tasks", *(tmp_path / f"{name}.yaml" for name in TASKS), "--batch_size", 4),
            *("--log_samples", "--output_path", output),
        )
        results = json.loads(next(output.rglob("results_*.json")).read_text())["results"]
        scores = [results["choose"]["acc,none"], results["choose"]["acc_norm,none"]]
        scores.append(results["finish"]["exact_match,trim"])
        chosen, finished = (
            [json.loads(line)["resps"] for line in next(output.rglob(f"samples_{name}_*")).read_text().splitlines()]
            for name in TASKS
        )
        logprobs, is_greedy = zip(*(ending for sentence in chosen for (ending,) in sentence), strict=True)
        print(f"{back_end}: acc, acc_norm, exact_match = {scores}")
        return scores, list(map(float, logprobs)), is_greedy, finished

    write_tasks(tmp_path)
    url = f"{server.url}/v1/completions"
    scores, logprobs, *answers = evaluate("local-completions", f"model={SMOLLM2},base_url={url},tokenizer={smollm2}")
    their_scores, their_logprobs, *their_answers = evaluate("hf", f"pretrained={smollm2},dtype=float32")
    print("largest logprob difference:", max(abs(a - b) for a, b in zip(logprobs, their_logprobs, strict=True)))
    assert scores == their_scores and all(0 < score < 1 for score in scores)
    assert len(logprobs) == 3 * len(SENTENCES) and logprobs == pytest.approx(their_logprobs, abs=1e-3)
    assert answers == their_answers
