// Package snippets declares what the Go fragments in docs/ take for granted.
package snippets

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"testing"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/dataset"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/blob"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/hdfs"
	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/cuda"
	"github.com/ckpt/ckpt/gpu/mesh"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/disk"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

var (
	ctx            context.Context
	saver, serving *checkpoint.Saver
	status         trainstatus.Status
	rank, trainer  int
	servers        []string
	users          *ps.SparseTable
	table          *client.Sparse

	keys              []uint64
	values, gradients []float32

	accept, call *tls.Config
	token        string

	openEmptyStore func(*testing.T) fs.FS
)
