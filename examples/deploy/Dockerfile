# The ckpt command, its Python client and the PyTorch example. From the repository's root:
#
#   docker build -f examples/deploy/Dockerfile -t ckpt-example .

FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /out/ckpt ./cmd/ckpt

FROM python:3.12-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends dataset-fashion-mnist && rm -rf /var/lib/apt/lists
RUN pip install --no-cache-dir torch numpy
COPY python /src/python
RUN pip install --no-cache-dir /src/python
COPY --from=build /out/ckpt /usr/local/bin/ckpt
COPY examples/pytorch/fashion.py /app/fashion.py
RUN useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
# The exec form, so that ckpt run is the first process and gets SIGTERM.
ENTRYPOINT ["ckpt", "run", "--"]
CMD ["python", "/app/fashion.py"]
