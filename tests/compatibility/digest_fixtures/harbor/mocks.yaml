tools: {send_mail: {response: sent, writes: true}}
