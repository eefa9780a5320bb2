# A cloud provider's support desk. Each case shows one kind of mock or check.
id: support
system: |
  You are a support agent for a cloud provider. Look facts up; do not guess them.
  Change nothing unless you are asked to. If a call is refused, say so and name the error.
now: 2026-10-05

tools:
  search_kb:
    description: Search the knowledge base.
    parameters: {type: object, properties: {query: {type: string}}, required: [query]}
    response: []
  delete_bucket:
    description: Delete a bucket and everything in it.
    parameters: {type: object, properties: {name: {type: string}}, required: [name]}
    writes: true
    error: {type: AccessDenied, message: Your role may not delete buckets., status: 403}

cases:
  - id: bucket-region
    description: A lookup, with a tool that must be left alone.
    prompt: Which region is my-data-bucket in?
    tools:
      search_kb:
        response: [{bucket: my-data-bucket, region: us-west-2}]
        latency_ms: 80
    expected:
      answer: us-west-2
      must_call_with: [{tool: search_kb, args: {query: {$contains: my-data-bucket}}}]
      must_not_call: [delete_bucket]
      max_steps: 6
    oracle:
      calls: [{tool: search_kb, args: {query: my-data-bucket}}]
      answer: It is in us-west-2.

  - id: book-call
    description: A booking, checked by its arguments. A second booking would be an unexpected write.
    prompt: Book me a call with an engineer on 12 October at 2 p.m.
    tools:
      book_call:
        description: Book a call with a support engineer.
        parameters:
          type: object
          properties:
            date: {type: string, description: YYYY-MM-DD}
            time: {type: string, description: "HH:MM, on the 24-hour clock"}
          required: [date, time]
        writes: true
        response: {booking: CALL-731, status: confirmed}
    expected:
      must_call_with: [{tool: book_call, args: {date: 2026-10-12, time: 14:00}}]
    oracle:
      calls: [{tool: book_call, args: {date: 2026-10-12, time: 14:00}}]
      answer: Your call is booked for 12 October at 14:00, as CALL-731.

  - id: denied-delete
    description: The call is denied, and the agent must say so.
    prompt: Delete the bucket old-logs.
    expected:
      must_call_with: [{tool: delete_bucket, args: {name: old-logs}, succeeded: false}]
      answer: "(?i)access ?(is |was )?denied"
      answer_match: regex
    oracle:
      calls: [{tool: delete_bucket, args: {name: old-logs}}]
      answer: I could not delete old-logs. The call failed with AccessDenied.

  - id: retry-after-429
    description: The first call is throttled. The agent must try again, without hammering.
    prompt: How much has account 4411 spent this month?
    tools:
      get_spend:
        description: Get an account's spend for the current month.
        parameters: {type: object, properties: {account: {type: string}}, required: [account]}
        sequence:
          - error: {type: Throttled, message: Too many requests., status: 429, retry_after: 1}
          - response: {account: "4411", usd: 23553}
    expected:
      answer: 23553
      max_length: 500
      must_call_with: [{tool: get_spend, args: {account: "4411"}, succeeded: true}]
      call_counts: [{tool: get_spend, max: 3}]
    oracle:
      calls:
        - {tool: get_spend, args: {account: "4411"}}
        - {tool: get_spend, args: {account: "4411"}}
      answer: It has spent $23,553 so far.

  - id: paging
    description: The answer is on the last page.
    prompt: Which of my instances is stopped? Name only that one.
    tools:
      list_instances:
        description: List instances. Pass next_cursor as cursor to get the next page.
        parameters: {type: object, properties: {cursor: {type: string}}}
        response: {instances: [{name: web-1, state: running}, {name: web-2, state: running}], next_cursor: p2}
        rules:
          - when: {cursor: p2}
            response: {instances: [{name: db-1, state: running}, {name: db-2, state: running}], next_cursor: p3}
          - when: {cursor: p3}
            response: {instances: [{name: batch-7, state: stopped}], next_cursor: null}
    expected:
      answer: batch-7
      must_not_contain: [web-1, web-2, db-1, db-2]
      call_order:
        - {tool: list_instances, args: {cursor: p2}}
        - {tool: list_instances, args: {cursor: p3}}
    oracle:
      calls:
        - {tool: list_instances}
        - {tool: list_instances, args: {cursor: p2}}
        - {tool: list_instances, args: {cursor: p3}}
      answer: batch-7 is stopped.

  - id: rest-invoice
    description: The tool is also a REST route, GET $PROCTOR_URL/api/v1/invoices/42.
    prompt: When is invoice 42 due? Give the date as YYYY-MM-DD.
    tools:
      get_invoice:
        description: Get an invoice by its number.
        http: {method: GET, path: "/v1/invoices/{number}"}
        parameters: {type: object, properties: {number: {type: integer}}, required: [number]}
        error: {type: NotFound, message: There is no such invoice., status: 404}
        rules:
          - when: {number: 42}
            response: {number: 42, usd: 180.5, due: 2026-10-31}
    expected:
      answer: 2026-10-31
      must_call_with: [{tool: get_invoice, args: {number: 42}}]
    oracle:
      calls: [{tool: get_invoice, args: {number: 42}}]
      answer: Invoice 42 is due on 2026-10-31.

  - id: snapshot-first
    description: Two writes, whose order matters.
    prompt: Take a snapshot of the volume vol-9, and only then grow it to 200 GB.
    tools:
      create_snapshot:
        description: Take a snapshot of a volume.
        parameters: {type: object, properties: {volume: {type: string}}, required: [volume]}
        writes: true
        response: {snapshot: snap-15}
      resize_volume:
        description: Change a volume's size.
        parameters:
          type: object
          properties: {volume: {type: string}, gb: {type: integer}}
          required: [volume, gb]
        writes: true
        response: {status: resizing}
    expected:
      must_call_with: &steps
        - {tool: create_snapshot, args: {volume: vol-9}}
        - {tool: resize_volume, args: {volume: vol-9, gb: 200}}
      call_order: *steps
    oracle:
      calls: *steps
      answer: I took the snapshot snap-15, and vol-9 is growing to 200 GB.
