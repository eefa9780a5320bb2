# A classifier: one enquiry in, one label out. Case and punctuation are ignored, and no judge is needed.
# The reference labels are model-labelled.
id: classifier
labels: [billing, shipping, account, technical, other]
system: "Route the enquiry. Answer with one word: billing, shipping, account, technical or other."

cases:
  - id: refund
    prompt: I sent the lamp back two weeks ago and still haven't had my money.
    expected: {answer: billing, answer_match: label}
    oracle: {answer: Billing.}

  - id: late-parcel
    prompt: The tracking page has said "in transit" since Monday.
    expected: {answer: shipping, answer_match: label}
    oracle: {answer: shipping}

  - id: new-email
    prompt: How do I change the email address that I sign in with?
    expected: {answer: account, answer_match: label}
    oracle: {answer: account}

  - id: crash
    prompt: La aplicación se cierra cada vez que abro el carrito.
    difficulty: medium
    expected: {answer: technical, answer_match: label}
    oracle: {answer: technical}

  - id: job-enquiry
    prompt: Are you hiring?
    expected: {answer: other, answer_match: label}
    oracle: {answer: other}
