# A chatbot, whose reply makes sense only beside the conversation. Each prompt is the last user message.
# The keywords always count; with --judge-model, so does a judge's view of the reply's relevance.
id: chatbot
system: |
  You answer questions for a permit office, which is open on weekdays from 9 a.m. to 4 p.m.
  A parking permit needs a driving licence and a utility bill. A building permit needs a site plan.

definitions:
  - &relevant
    id: relevant
    type: judge_thread
    criterion: The reply directly answers the user's latest question.
    optional: true

cases:
  - id: opening-time
    messages:
      - {role: user, content: "What time does the office open?"}
    expected: {answer: '\b0?9\b', answer_match: regex, max_length: 500, judge: [*relevant]}
    oracle: {answer: The office opens at 9 a.m. on weekdays.}

  - id: follow-up
    messages:
      - {role: user, content: "What do I bring for a parking permit?"}
      - {role: assistant, content: A driving licence and a utility bill.}
      - {role: user, content: "And for a building one?"}
    expected: {answer: site plan, judge: [*relevant]}
    oracle: {answer: "For a building permit, bring a site plan."}
