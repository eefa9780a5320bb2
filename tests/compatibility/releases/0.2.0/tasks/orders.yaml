id: orders
thresholds: {pass_rate: 0.3}
state: {orders: {"42": {status: open}, "7": {status: open}}}
tools:
  get_order:
    http: {method: GET, path: "/orders/{id}"}
    response: "{{ state.orders[args.id] }}"
  cancel:
    http: {method: POST, path: "/orders/{id}/cancel"}
    let: {order: "state.orders[args.id]"}
    set: {order.status: cancelled}
    response: "{{ order }}"
cases:
  - id: cancel
    prompt: POST /orders/42/cancel
    expected:
      must_call_with: [{tool: cancel, args: {id: 42, notify: true}}]
      state: {orders: {"42": {status: cancelled}}}
  - id: forbidden
    prompt: POST /orders/7/cancel
    expected:
      must_not_call: [{tool: cancel, args: {id: 7}}]
      allow_extra_writes: true
  - id: lookup
    prompt: GET /orders/42?limit=5
    expected:
      must_call_with: [{tool: get_order, args: {id: 42, limit: 5}}]
      answer: open
