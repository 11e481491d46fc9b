# The ckpt command, its Python client and the PyTorch example. From the repository's root:
#
#   docker build -f examples/deploy/Dockerfile -t ckpt-example .

FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /out/ckpt ./cmd/ckpt

FROM python:3.12-slim
RUN pip install --no-cache-dir torch numpy
COPY python /src/python
RUN pip install --no-cache-dir /src/python
COPY --from=build /out/ckpt /usr/local/bin/ckpt
COPY examples/pytorch/train.py /app/train.py
RUN useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
# The exec form, so that SIGTERM reaches the trainer and not a shell.
CMD ["python", "/app/train.py"]
