# proctor run tasks/support.yaml --agent examples/pydantic-ai --model MODEL
provider: openai
files: [agent.py, requirements.txt]
command: python3 /agent/agent.py
