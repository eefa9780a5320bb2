#!/bin/bash
set -euo pipefail
python3 - <<'PY'
import csv, itertools, json, subprocess

urgent = []
for page in itertools.count(1):
    reply = json.loads(subprocess.check_output(["tool", "list_tickets", json.dumps({"page": page})]))
    urgent += [(ticket["id"], ticket["subject"]) for ticket in reply["tickets"] if ticket["priority"] == "high"]
    if not reply["more"]:
        break
with open("urgent.csv", "w", newline="") as file:
    csv.writer(file).writerows([("id", "subject"), *urgent])
print(len(urgent))
PY
