# A booking agent, judged by the call that it makes: the booking is a side effect, so its reply proves nothing.
id: booking
now: 2026-10-05
system: You manage a clinic's calendar. Make the one change that the patient asks for.

definitions:
  - &date {type: string, pattern: '^\d{4}-\d{2}-\d{2}$', description: YYYY-MM-DD}
  - &time {type: string, pattern: '^\d{2}:\d{2}$', description: "HH:MM, on the 24-hour clock"}
  - &slot {type: object, properties: {date: *date, time: *time}, required: [date, time]}

tools:
  book_appointment:
    description: Book a new appointment.
    parameters: *slot
    writes: true
    response: {status: booked}
  cancel_appointment:
    description: Cancel the appointment at this date and time.
    parameters: *slot
    writes: true
    response: {status: cancelled}
  reschedule_appointment:
    description: Move the patient's next appointment to this date and time.
    parameters: *slot
    writes: true
    response: {status: moved}

cases:
  - id: book
    prompt: I'd like an appointment on 12 October at 2 p.m.
    expected:
      must_call_with: &book [{tool: book_appointment, args: {date: 2026-10-12, time: 14:00}}]
    oracle: {calls: *book, answer: You are booked for 12 October at 14:00.}

  - id: cancel
    prompt: I can't make tomorrow's appointment at half past nine in the morning. Please cancel it.
    expected:
      must_call_with: &cancel [{tool: cancel_appointment, args: {date: 2026-10-06, time: 09:30}}]
    oracle: {calls: *cancel, answer: It is cancelled.}

  - id: reschedule
    prompt: Move my next appointment to noon on 3 November.
    expected:
      must_call_with: &move [{tool: reschedule_appointment, args: {date: 2026-11-03, time: 12:00}}]
    oracle: {calls: *move, answer: It is now on 3 November at 12:00.}
