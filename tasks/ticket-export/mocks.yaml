tools:
  list_tickets:
    description: List the open tickets, a page at a time. Pages start at 1.
    parameters: {type: object, properties: {page: {type: integer, minimum: 1}}, required: [page]}
    response: {tickets: [], more: false}
    rules:
      - when: {page: 1}
        response:
          tickets:
            - {id: 71, priority: high, subject: "Checkout fails, again"}
            - {id: 72, priority: low, subject: Typo on the pricing page}
          more: true
      - when: {page: 2}
        response:
          tickets:
            - {id: 75, priority: high, subject: Invoices are not sent}
          more: false
  close_ticket:
    description: Close a ticket.
    parameters: {type: object, properties: {id: {type: integer}}, required: [id]}
    writes: true
    response: {closed: true}
