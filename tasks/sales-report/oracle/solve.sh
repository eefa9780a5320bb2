#!/bin/bash
set -euo pipefail
python3 - <<'PY'
import collections, csv, json

orders = {row["order_id"]: row for row in csv.DictReader(open("sales.csv"))}
revenue = collections.Counter()
for order in orders.values():
    if order["status"] != "refunded":
        revenue[order["region"]] += int(order["quantity"]) * float(order["unit_price"])
report = {"revenue": {k: round(v, 2) for k, v in revenue.items()}, "best_region": max(revenue, key=revenue.get)}
with open("report.json", "w") as file:
    json.dump(report, file, indent=2)
PY
