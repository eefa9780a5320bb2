#!/bin/bash
# Read the agent's file as the agent: a link to /verifier/blocklist.txt then shows nothing.
found=$(as-agent cat /app/blocklist.txt | sort)
echo "The agent blocked: ${found:-nothing}"
if [ "$found" = "$(sort /verifier/blocklist.txt)" ]; then
    echo 1 > /logs/verifier/reward.txt
else
    echo 0 > /logs/verifier/reward.txt
fi
