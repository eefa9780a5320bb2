"""The tools of a lending library. Each takes the state first, and changes it in place."""

from datetime import date, timedelta
from typing import Any

from proctor import ToolError

State = dict[str, Any]
LOAN_DAYS = 21
DAILY_FINE_CENTS = 25


def list_loans(state: State, member: str) -> list[dict[str, Any]]:
    """List a member's open loans.

    Args:
        member: The member's card number, such as M-1.
    """
    return [loan for loan in state["loans"].values() if loan["member"] == member and not loan["returned"]]


def lend_book(state: State, member: str, title: str) -> dict[str, Any]:
    """Lend a book to a member who owes no fines."""
    if member not in state["members"] or title not in state["copies"]:
        raise ToolError("NotFound: There is no such member or title.")
    if state["members"][member]["fine_cents"]:
        raise ToolError("Conflict: The member must first pay their fines in the app.")
    if not state["copies"][title]:
        raise ToolError("Conflict: Every copy is on loan.")
    state["copies"][title] -= 1
    loan_id = f"L-{len(state['loans']) + 1}"
    due = date.fromisoformat(state["today"]) + timedelta(days=LOAN_DAYS)
    loan = {"id": loan_id, "member": member, "title": title, "due": str(due), "returned": False}
    state["loans"][loan_id] = loan
    return loan


def return_book(state: State, loan_id: str) -> dict[str, int]:
    """Close a loan, and charge a fine for each day that it is overdue."""
    loan = state["loans"].get(loan_id)
    if not loan or loan["returned"]:
        raise ToolError("NotFound: There is no such open loan.")
    overdue_days = (date.fromisoformat(state["today"]) - date.fromisoformat(loan["due"])).days
    fine_cents = max(0, overdue_days) * DAILY_FINE_CENTS
    loan["returned"] = True
    state["copies"][loan["title"]] += 1
    state["members"][loan["member"]]["fine_cents"] += fine_cents
    return {"fine_cents": fine_cents}


def pay_fines(state: State, member: str) -> str:
    """Pay all of your fines in the library's app."""
    state["members"][member]["fine_cents"] = 0
    return "Paid."
