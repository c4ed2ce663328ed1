"""Each rule under `promtool test rules`: it fires for a sick server, and not for a healthy one beside it."""

import subprocess

import pytest
import yaml

from tests.support.monitoring import ALERTS_FILE, RULES

MODEL = {"model": "m"}


def outcomes(outcome, sick, healthy):
    return {
        'phalanx_requests_ended_total{api="openai",outcome="ok"}': ("0+1000x30", "0+1000x30"),
        'phalanx_requests_ended_total{api="openai",outcome="invalid"}': ("0x30", "0+1000x30"),
        f'phalanx_requests_ended_total{{api="grpc",outcome="{outcome}"}}': (sick, healthy),
    }


def histogram(name, labels, bound, higher):
    """A tenth of the sick server's observations are above the bound."""
    return {
        f'{name}_bucket{{{labels}le="{bound}"}}': ("0+90x30", "0+100x30"),
        f'{name}_bucket{{{labels}le="{higher}"}}': ("0+100x30", "0+100x30"),
        f'{name}_bucket{{{labels}le="+Inf"}}': ("0+100x30", "0+100x30"),
    }


# Each series' values, a minute apart, on the sick and on the healthy server; a minute at which the alert is still
# silent, and one at which it fires; its own labels.
CASES = {
    # The second target is down as well, but is not Phalanx.
    "PhalanxDown": ({"up{}": ("1 1 0x28", "0x30"), "phalanx_build_info{}": ("1 1 stale", "_")}, 3, 20, {}),
    "PhalanxReplicaDown": (
        {'phalanx_model_replica_up{model="m",replica="1"}': ("1 0x9", "1 1 1 0 1x6")},
        2,
        3,
        MODEL | {"replica": "1"},
    ),
    "PhalanxStepStuck": (
        {
            'phalanx_model_liveness_probe_age_seconds{model="m"}': ("0+60x9", "0+60x9"),
            'phalanx_model_running_sequences{model="m"}': ("1x9", "0x9"),
        },
        3,
        4,
        MODEL,
    ),
    "PhalanxRequestsFailing": (outcomes("failed", "0+100x30", "0+10x30"), 4, 7, {}),
    "PhalanxOverloaded": (outcomes("overloaded", "0+20x30", "0+1x30"), 9, 12, {}),
    "PhalanxSlowFirstToken": (
        histogram("phalanx_model_time_to_first_token_seconds", 'model="m",', 10, 25),
        9,
        12,
        MODEL,
    ),
    "PhalanxPreempting": ({'phalanx_model_preemptions_total{model="m"}': ("0+1x30", "0 9x29")}, 14, 17, MODEL),
    "PhalanxRestarting": (
        {'phalanx_restarts_total{process="shards"}': ("0x10 1 2 3x9", "0x10 1 2 2x9")},
        12,
        13,
        {"process": "shards"},
    ),
    "PhalanxPoisonousRequest": ({'phalanx_model_poisonous_requests_total{model="m"}': ("0 0 1", "4 4 4")}, 1, 2, MODEL),
    "PhalanxFallback": (
        {'phalanx_model_fallback{model="m",part="kernels"}': ("0 1", "0 0")},
        0,
        1,
        MODEL | {"part": "kernels"},
    ),
    "PhalanxEventLoopLag": (histogram("phalanx_event_loop_lag_seconds", "", 0.1, 0.25), 9, 12, {}),
    "PhalanxTensorModelError": ({'phalanx_tensor_model_errors{model="m"}': ("1x9", "1 1 0x7")}, 4, 5, MODEL),
}


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_file_is_valid():
    assert f"{len(RULES)} rules found" in promtool("check", "rules", ALERTS_FILE)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_a_rule_fires_when_it_should(rule, tmp_path):
    series, silent_minute, firing_minute, labels = CASES[rule["alert"]]
    inputs = [
        {"series": name.replace("{", f'{{job="j",instance="{instance}",'), "values": values}
        for name, both in series.items()
        for instance, values in zip(("sick", "healthy"), both, strict=True)
    ]
    labels = {"job": "j", "instance": "sick", **rule["labels"], **labels}
    expected = {silent_minute: [], firing_minute: [{"exp_labels": labels, "exp_annotations": rule["annotations"]}]}
    checks = [{"eval_time": f"{at}m", "alertname": rule["alert"], "exp_alerts": each} for at, each in expected.items()]
    tests = [{"interval": "1m", "input_series": inputs, "alert_rule_test": checks}]
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS_FILE)], "tests": tests}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "test.yaml")
