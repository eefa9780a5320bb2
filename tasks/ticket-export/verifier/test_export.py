import csv


def test_rows(workdir):
    with open(workdir / "urgent.csv", newline="") as file:
        rows = sorted((row["id"], row["subject"]) for row in csv.DictReader(file))
    assert rows == [("71", "Checkout fails, again"), ("75", "Invoices are not sent")], "the urgent tickets"


def test_read_every_page(trace):
    pages = {call.args["page"] for call in trace if call.tool == "list_tickets" and not call.error}
    assert pages >= {1, 2}, f"read only the pages {sorted(pages)}"
