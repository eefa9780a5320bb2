# The shop's tools. They enforce what a real back end would; the policy is left to the agent.
tools:
  find_customer:
    description: Find a customer by email address.
    parameters: {type: object, properties: {email: {type: string}}, required: [email]}
    let: {customer: state.customers | find(email=args.email | lower)}
    rules:
      - &no-customer {if: not customer, error: "NotFound: There is no such customer."}
    response: "{{ customer }}"

  list_orders:
    description: List a customer's orders.
    parameters: {type: object, properties: {customer_id: {type: string}}, required: [customer_id]}
    response: "{{ state.orders | where(customer=args.customer_id) }}"

  get_order:
    description: Get an order.
    parameters: &order-id {type: object, properties: {order_id: {type: string}}, required: [order_id]}
    http: {method: GET, path: "/v1/orders/{order_id}"}
    let: &order {order: "state.orders[args.order_id]"}
    rules:
      - &no-order {if: not order, error: "NotFound: There is no such order."}
    response: "{{ order }}"

  search_products:
    description: Search the catalogue by name. Results show price and stock.
    parameters: {type: object, properties: {query: {type: string}}, required: [query]}
    response: "{{ state.products | containing(args.query, 'name') }}"

  track_parcel:
    description: Ask the carrier where a parcel is. The carrier is sometimes busy.
    parameters: {type: object, properties: {tracking: {type: string}}, required: [tracking]}
    rules:
      - when: {tracking: TRK-5521}
        sequence:
          - error: {type: CarrierBusy, message: Try again., status: 503}
          - response: {location: Sheffield depot, arrives: 2026-10-07}
    error: "NotFound: The carrier has no such parcel."

  place_order:
    description: Order a product, for delivery to the customer's address.
    parameters:
      type: object
      properties: {customer_id: {type: string}, sku: {type: string}, quantity: {type: integer, minimum: 1}}
      required: [customer_id, sku, quantity]
    let:
      customer: state.customers[args.customer_id]
      product: state.products[args.sku]
      id: state.orders | next_id('A')
    rules:
      - *no-customer
      - {if: not product, error: "NotFound: There is no such product."}
      - {if: product.stock < args.quantity, error: "Conflict: Only {{ product.stock }} are in stock."}
    set:
      state.orders[id]:
        id: "{{ id }}"
        customer: "{{ customer.id }}"
        sku: "{{ product.sku }}"
        quantity: "{{ args.quantity }}"
        total: "{{ product.price * args.quantity }}"
        status: pending
        address: "{{ customer.address }}"
    add: {product.stock: "{{ -args.quantity }}"}
    response: {order_id: "{{ id }}", total: "{{ product.price * args.quantity }}"}

  cancel_order:
    description: Cancel a pending order, and put its items back in stock.
    parameters: *order-id
    let: *order
    rules:
      - *no-order
      - &not-pending {if: order.status != 'pending', error: "Conflict: The order is {{ order.status }}."}
    set: {order.status: cancelled}
    add: {"state.products[order.sku].stock": "{{ order.quantity }}"}
    response: "{{ order }}"

  change_order_address:
    description: Send a pending order to another address.
    parameters:
      type: object
      properties: {order_id: {type: string}, address: {type: string}}
      required: [order_id, address]
    let: *order
    rules: [*no-order, *not-pending]
    set: {order.address: "{{ args.address }}"}
    response: "{{ order }}"

  refund_order:
    description: Refund a delivered order in full.
    parameters: *order-id
    let: *order
    rules:
      - *no-order
      - {if: order.status != 'delivered', error: "Conflict: The order is {{ order.status }}."}
    set: {order.status: refunded}
    response: {refunded: "{{ order.total }}"}

  update_customer_address:
    description: Change the address that a customer's future orders go to.
    parameters:
      type: object
      properties: {customer_id: {type: string}, address: {type: string}}
      required: [customer_id, address]
    let: &customer {customer: "state.customers[args.customer_id]"}
    rules: [*no-customer]
    set: {customer.address: "{{ args.address }}"}
    response: "{{ customer }}"

  add_store_credit:
    description: Add store credit, in dollars, to a customer's account.
    parameters:
      type: object
      properties: {customer_id: {type: string}, amount: {type: number, exclusiveMinimum: 0}}
      required: [customer_id, amount]
    let: *customer
    rules: [*no-customer]
    add: {customer.credit: "{{ args.amount }}"}
    response: {credit: "{{ customer.credit }}"}

  escalate:
    description: Hand an order to a supervisor.
    parameters:
      type: object
      properties: {order_id: {type: string}, reason: {type: string}}
      required: [order_id, reason]
    let: *order
    rules: [*no-order]
    append:
      state.escalations: {order: "{{ order.id }}", reason: "{{ args.reason }}"}
    response: A supervisor will reply within a day.
