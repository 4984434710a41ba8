import json
import re

from tests.rig import ROOT, wait_for


def test_the_alerts_and_the_dashboard_use_only_metrics_that_exist(daemon, wire):
    running = daemon()
    wire.publish({"symbol": "A", "price": 1}, b"garbage")
    dashboard = json.dumps(json.loads((ROOT / "deploy/grafana.json").read_text()))
    used = set(re.findall(r"ticklane_\w+", dashboard + (ROOT / "deploy/alerts.yaml").read_text()))
    assert len(used) > 10
    wait_for(lambda: used <= set(re.findall(r"^ticklane_\w+", running.fetch("/metrics")[1].decode(), re.MULTILINE)))
