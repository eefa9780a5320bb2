must_not_call: [send_mail]
