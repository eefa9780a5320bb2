files:
  - path: config.json
    json:
      $eq: {service: checkout, debug: false, server: {port: 443, tls: true, workers: 4}}
  - path: CHANGES.txt
    text: [Raised the number of workers, 443]
  - {path: debug.log, exists: false}
