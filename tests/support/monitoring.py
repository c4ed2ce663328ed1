"""The dashboard and the alert rules that the project ships, and the queries in them."""

import json
from pathlib import Path

import yaml

DIRECTORY = Path(__file__).parents[2] / "monitoring"
ALERTS_FILE = DIRECTORY / "prometheus-alerts.yaml"
DASHBOARD = json.loads((DIRECTORY / "grafana-dashboard.json").read_text())
RULES = [rule for group in yaml.safe_load(ALERTS_FILE.read_text())["groups"] for rule in group["rules"]]
TARGETS = [(panel["title"], target) for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
VARIABLE_QUERIES = {each["name"]: each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"}
