FROM python:3.13.7-slim

WORKDIR /app
COPY pyproject.toml README.md LICENSE /src/
COPY bide /src/bide
RUN pip install --no-cache-dir '/src[postgres]' && useradd --create-home worker && chown worker /app
COPY examples examples

USER worker
ENV PYTHONUNBUFFERED=1
