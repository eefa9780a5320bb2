state:
  customers: [{id: cus_1, object: customer}, {id: cus_2, object: customer}, {id: cus_3, object: customer}]
  issues: [{number: 1, title: A}, {number: 2, title: B}, {number: 3, title: C}]
  channels: [{id: C1}, {id: C2}, {id: C3}]
  messages: []
tools:
  list_customers:
    http: {host: api.stripe.com, path: /v1/customers}
    let: {rest: "state.customers | selectattr('id', 'gt', args.starting_after | default('')) | list"}
    response: {object: list, url: /v1/customers, data: "{{ rest | page(1, 2) }}", has_more: "{{ rest | length > 2 }}"}
  create_customer:
    http: {host: api.stripe.com, method: POST, path: /v1/customers}
    let: {customer: {id: "{{ state.customers | next_id('cus_') }}", object: customer, metadata: "{{ args.metadata }}"}}
    append: {state.customers: "{{ customer }}"}
    response: "{{ customer }}"
  create_charge:
    http: {host: api.stripe.com, method: POST, path: /v1/charges}
    error: {status: 402, body: {error: {type: card_error, code: card_declined, message: Declined.}}}
  get_repository:
    http: {host: api.github.com, path: "/repos/{owner}/{repo}"}
    rules:
      - when: {repo: missing}
        error: {type: NotFound, body: {message: Not Found}}
    response: {url: "{{ base_url }}/repos/{{ args.owner }}/{{ args.repo }}"}
  list_issues:
    http: {host: api.github.com, path: "/repos/{owner}/{repo}/issues"}
    parameters: {type: object, properties: {page: {type: integer}}}
    let: {page: args.page | default(1)}
    response: "{{ state.issues | page(page, 2) }}"
    headers:
      Link: '{% if page * 2 < state.issues | length %}<{{ base_url }}/repos/o/r/issues?page={{ page + 1 }}>; rel="next"{% endif %}'
  create_issue:
    http: {host: api.github.com, method: POST, path: "/repos/{owner}/{repo}/issues"}
    let: {issue: {number: "{{ state.issues | next_id(field='number') }}", title: "{{ args.title }}"}}
    append: {state.issues: "{{ issue }}"}
    status: 201
    response: "{{ issue }}"
  get_asset:
    http: {host: api.github.com, path: "/assets/{path:path}"}
    file: asset.bin
  list_channels:
    http: {host: slack.com, method: POST, path: /api/conversations.list}
    response:
      ok: true
      channels: "{{ state.channels | page(2 if args.cursor else 1, 2) }}"
      response_metadata: {next_cursor: "{{ '' if args.cursor else 'next' }}"}
  post_message:
    http: {host: slack.com, method: POST, path: /api/chat.postMessage}
    rules:
      - if: not state.channels | find(id=args.channel)
        error: {status: 200, body: {ok: false, error: channel_not_found}}
    append: {state.messages: "{{ args.text }}"}
    response: {ok: true}
