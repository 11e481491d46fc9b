# The tables of criteo.py. Start one server for each address:
#
#   ckpt serve --config criteo.yaml --rank 0
#   ckpt serve --config criteo.yaml --rank 1
root: runs/criteo
servers: ["127.0.0.1:7070", "127.0.0.1:7071"]
trainers: 2
keep: {last: 3}
deltas: true
sparse:
  embeddings: {dim: 9, mode: sync, seed: 1}
