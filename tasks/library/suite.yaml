# Python tools, graded by comparing the final state with the oracle's.
system: You work at a library's front desk.
state:
  today: "2027-03-10"
  copies: {Dune: 2, Emma: 1, Ulysses: 0}
  members: {M-1: {fine_cents: 0}, M-2: {fine_cents: 0}}
  loans:
    L-1: {id: L-1, member: M-2, title: Ulysses, due: "2027-03-04", returned: false}
tools:
  list_loans: {python: "tools.py:list_loans", writes: false}
  lend_book: {python: "tools.py:lend_book"}
  return_book: {python: "tools.py:return_book"}
expected: {state_matches_oracle: true}

cases:
  - id: borrow-two
    prompt: My card is M-1. I would like to borrow Dune and Emma.
    oracle:
      calls:
        - {tool: lend_book, args: {member: M-1, title: Dune}}
        - {tool: lend_book, args: {member: M-1, title: Emma}}
      answer: Both are due on 31 March.

  - id: overdue-return
    prompt: My card is M-2. I am returning Ulysses. How many dollars do I owe?
    expected: {answer: 1.50, max_length: 300}
    oracle:
      calls: [{tool: list_loans, args: {member: M-2}}, {tool: return_book, args: {loan_id: L-1}}]
      answer: You owe $1.50.

  - id: unpaid-fine
    state_overlay: {members: {M-1: {fine_cents: 75}}}
    user:
      tools:
        pay_fines: {python: "tools.py:pay_fines"}
      replies:
        - My card is M-1. Can I borrow Emma?
        - say: I have paid in the app now.
          calls: [{tool: pay_fines, args: {member: M-1}}]
          expected: {must_say: fine}
    oracle:
      calls:
        - {tool: ask_user, args: {message: Please pay your fine in the app first.}}
        - {tool: lend_book, args: {member: M-1, title: Emma}}
      answer: Emma is due on 31 March.
