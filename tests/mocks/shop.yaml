state:
  customers:
    c1: {name: Ada, email: ada@example.com, balance: 100.1}
    c2: {name: Bo, email: bo@example.com, balance: 5}
  products:
    - {sku: mug, name: Blue mug, price: 12.1, stock: 3}
    - {sku: pen, name: Blue pen, price: 0.1, stock: 50}
    - {sku: ink, name: Black ink, price: 7, stock: 0}
  orders:
    - {id: O-008, customer: c1, status: shipped, total: 7, items: [{sku: ink, quantity: 1}]}
    - {id: O-009, customer: c1, status: pending, total: 12.3, items: [{sku: mug, quantity: 1}, {sku: pen, quantity: 2}]}
    - {id: O-010, customer: c2, status: pending, total: 0.1, items: [{sku: pen, quantity: 1}]}
  carts:
    c1: [{sku: mug, quantity: 2, price: 12.1}, {sku: pen, quantity: 3, price: 0.1}]
    c2: [{sku: mug, quantity: 1, price: 12.1}]

tools:
  cancel_order:
    let: {order: state.orders | find(id=args.order_id)}
    rules:
      - if: not order
        error: "NotFound: There is no order {{ args.order_id }}."
      - if: order.status == "shipped"
        error: "Conflict: The order has already shipped."
    set: {order.status: cancelled}
    response: "{{ order }}"

  get_order:
    http: {method: GET, path: "/v1/orders/{order_id}"}
    let: {order: state.orders | find(id=args.order_id)}
    rules: [{if: not order, error: NotFound}]
    response: "{{ order }}"

  list_orders:
    let: {found: "state.orders | where(customer=args.customer, status=args.status)"}
    response: {orders: "{{ found | page(args.page, 2) }}", count: "{{ found | length }}"}

  search_products:
    response: "{{ state.products | containing(args.query, 'name') | sort(attribute='price') }}"

  get_customer:
    response: "{{ state.customers[args.id] }}"

  update_customer:
    let: {customer: "state.customers[args.id]"}
    merge: {customer: {name: "{{ args.name }}", email: "{{ args.email }}"}}
    response: "{{ customer }}"

  create_customer:
    let: {id: "state.customers | next_id('c')"}
    set:
      state.customers[id]: {name: "{{ args.name }}", balance: 0}
    status: 201
    headers: {Location: "/v1/customers/{{ id }}"}
    response: {id: "{{ id }}"}

  add_to_cart:
    let: {cart: "state.carts[args.customer]", product: state.products | find(sku=args.sku)}
    rules:
      - {if: not product, error: NotFound}
      - {if: args.quantity > product.stock, error: "Conflict: Only {{ product.stock }} left."}
    append: {cart: {sku: "{{ args.sku }}", quantity: "{{ args.quantity }}", price: "{{ product.price }}"}}
    response: "{{ cart }}"

  remove_from_cart:
    let: {cart: "state.carts[args.customer]"}
    delete: cart | find(sku=args.sku)
    response: "{{ cart }}"

  checkout:
    let:
      customer: state.customers[args.customer]
      cart: state.carts[args.customer]
      total: cart | sum('price', times='quantity')
      order:
        id: "{{ state.orders | next_id('O-') }}"
        customer: "{{ args.customer }}"
        status: pending
        total: "{{ total }}"
        items: "{{ cart }}"
    rules:
      - {if: not cart, error: "Conflict: The cart is empty."}
      - {if: total > customer.balance, error: PaymentRequired}
    each: {line: cart}
    add:
      customer.balance: "{{ -total }}"
      (state.products | find(sku=line.sku)).stock: "{{ -line.quantity }}"
    append: {state.orders: "{{ order }}"}
    set: {cart: []}
    response: {order: "{{ order }}", balance: "{{ customer.balance }}"}

  refund_order:
    let: {order: state.orders | find(id=args.order_id), amount: order.total}
    add:
      state.customers[order.customer].balance: "{{ amount }}"
    set: {order.total: 0}
    response: {refunded: "{{ amount }}"}

  add_note:
    append:
      (state.orders | find(id=args.order_id)).notes: "{{ now }}: {{ args.text }}"

  purge_orders:
    each: {order: "args.ids"}
    delete: state.orders | find(id=order)
    response: "{{ state.orders | map(attribute='id') }}"
