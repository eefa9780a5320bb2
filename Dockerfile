# The default sandbox image: where a task runs when it brings no Dockerfile of its own.
FROM python:3.11-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl git jq procps \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /app
