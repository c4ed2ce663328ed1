"""The dashboard's queries and the rules, in a real Prometheus that scrapes a server under load."""

import math
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import yaml

from tests.support import tensor_models
from tests.support.monitoring import ALERTS_FILE, RULES, TARGETS, VARIABLE_QUERIES
from tests.support.servers import Server, wait_until

KEY = "key"
VARIABLES = {"$job": "phalanx", "$instance": ".*", "$model": "tiny|scale", "$__rate_interval": "5m"}
ROUNDS = 40  # at most


@contextmanager
def prometheus(directory, server):
    """Yields a function that calls its API."""
    job = {
        "job_name": "phalanx",
        "authorization": {"credentials": KEY},
        "static_configs": [{"targets": [f"127.0.0.1:{server.ports['prometheus_port']}"]}],
    }
    intervals = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = directory / "prometheus.yml"
    config.write_text(yaml.safe_dump({"global": intervals, "rule_files": [str(ALERTS_FILE)], "scrape_configs": [job]}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [f"--config.file={config}", f"--storage.tsdb.path={directory / 'data'}", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *flags]) as process, httpx.Client(base_url=f"http://{address}") as http:

        def is_ready():
            with suppress(httpx.TransportError):
                return http.get("/-/ready").is_success

        def api(path, **parameters):
            reply = http.get(f"/api/v1/{path}", params=parameters)
            assert reply.is_success, (parameters, reply.text)
            return reply.json()["data"]

        try:
            wait_until(is_ready)
            yield api
        finally:
            process.kill()


@contextmanager
def small_server(tiny_llama, directory):
    """Its cache is too small for `load`, and it drafts, so that every panel has something to show."""
    tensor_models.write_scale(directory / "repository/scale/1", 1)
    flags = ["--model-id", tiny_llama, "--served-model-name", "tiny", "--model-repository", directory / "repository"]
    with Server(*flags, "--api-key", KEY, "--speculate", 2, "--max-batch-total-tokens", 400) as server:
        yield server


def load(server):
    bodies = [("/v1/completions", {"prompt": [9, 10] * 20 + [n], "max_tokens": 60, "temperature": 0}) for n in range(8)]
    bodies += [("/v1/completions", {"prompt": []}), ("/v1/models/scale:predict", {"instances": [[1, 2, 3]]})]
    with httpx.Client(base_url=server.url, headers=server.headers, timeout=60) as http, ThreadPoolExecutor(10) as pool:
        statuses = pool.map(lambda each: http.post(each[0], json=each[1]).status_code, bodies)
        assert list(statuses) == [200] * 8 + [400, 200]


def filled_in(query):
    return re.sub(r"\$\w+", lambda found: VARIABLES[found[0]], query)


def test_every_query_has_an_answer(tiny_llama, tmp_path):
    with small_server(tiny_llama, tmp_path) as server, prometheus(tmp_path, server) as api:

        def results(query):
            return api("query", query=filled_in(query))["result"]

        def scrapes():
            return [each["value"][1] for each in results("count_over_time(phalanx_build_info[1h])")]

        for _ in range(ROUNDS):
            load(server)
            before = scrapes()
            wait_until(lambda before=before: scrapes() != before)
            answers = [(title, target, results(target["expr"])) for title, target in TARGETS]
            empty = [
                title for title, _, series in answers if not any(math.isfinite(float(s["value"][1])) for s in series)
            ]
            if not empty:
                break
        assert not empty
        for title, target, series in answers:
            named = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
            assert all(named <= each["metric"].keys() for each in series), title
            assert named or len(series) == 1, title

        values = {}
        for name, query in VARIABLE_QUERIES.items():
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled_in(query)).groups()
            values[name] = api(f"label/{label}/values", **{"match[]": selector})
        assert (values["job"], len(values["instance"]), values["model"]) == (["phalanx"], 1, ["scale", "tiny"])

        # The preemptions so far may all have come before the first scrape, and rules are evaluated on their own clock.
        wait_until(lambda: load(server) or results('ALERTS{alertname="PhalanxPreempting"}'))
        rules = api("rules")["groups"][0]["rules"]
        assert [rule["health"] for rule in rules] == ["ok"] * len(RULES)
        assert not [rule["name"] for rule in rules if rule["state"] == "firing"]
        assert next(rule for rule in rules if rule["name"] == "PhalanxPreempting")["state"] == "pending"
        server.popen.terminate()
        wait_until(lambda: results('ALERTS{alertname="PhalanxDown"}'))
