"""The dashboard and the alert rules in deploy/."""

import json
import re
import shutil
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.shared import REPOSITORY

ALERTS = REPOSITORY / "deploy" / "alerts.yml"
DASHBOARD = json.loads((REPOSITORY / "deploy" / "grafana-dashboard.json").read_text("utf-8"))
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def test_every_series_and_label_that_they_name_exists(api):
    samples = [each for family in text_string_to_metric_families(api.get("/metrics").text) for each in family.samples]
    [group] = yaml.safe_load(ALERTS.read_text("utf-8"))["groups"]
    expressions = " ".join([*QUERIES, *(rule["expr"] for rule in group["rules"])])
    named = re.findall(r"(\w+:\w+)(?:{(\w+)=)?", expressions)
    exported = {(sample.name, label) for sample in samples for label in ("", *sample.labels)}
    assert len(named) > 25 and set(named) <= exported


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")
def test_promtool_accepts_the_rules_and_the_dashboards_queries(tmp_path):
    rules = [{"record": f"q{at}", "expr": re.sub(r"\$__\w+", "5m", query)} for at, query in enumerate(QUERIES)]
    (tmp_path / "queries.yml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", ALERTS, tmp_path / "queries.yml"], check=True)
