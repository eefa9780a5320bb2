id: desk
thresholds: {pass_rate: 0.5}
state: {orders: {"42": {status: open}}}
tools:
  cancel:
    http: {method: POST, path: "/orders/{id}/cancel"}
    parameters: {type: object, properties: {id: {type: string}}}
    let: {order: "state.orders[args.id]"}
    set: {order.status: cancelled}
    response: "{{ order }}"
cases:
  - id: cancel
    prompt: Cancel order 42.
    expected:
      must_call_with: [{tool: cancel, args: {id: "42"}}]
      state: {orders: {"42": {status: cancelled}}}
      judge: [{id: polite, criterion: It is polite., optional: true}]
    oracle: {calls: [{tool: cancel, args: {id: "42"}}], answer: It is cancelled.}
  - id: hours
    prompt: When do you open?
    expected: {answer: nine}
    oracle: {answer: At nine.}
