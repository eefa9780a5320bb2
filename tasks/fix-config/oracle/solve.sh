#!/bin/bash
set -euo pipefail
cat > config.json <<'JSON'
{
  "service": "checkout",
  "debug": false,
  "server": {"port": 443, "tls": true, "workers": 4}
}
JSON
rm debug.log
echo "Moved to port 443 with TLS, and turned debugging off." >> CHANGES.txt
