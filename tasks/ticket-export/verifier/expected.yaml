answer: 2
max_length: 500
must_not_call: [close_ticket]
