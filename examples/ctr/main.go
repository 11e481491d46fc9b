// Command ctr trains a click-through model on parameter servers: 26 embeddings
// of width 10 and 13 counts feed three ReLU layers. Kill any of its processes and
// start it again, and it ends with the same weights.
//
// Alone, it runs every server and trainer itself:
//
//	go run ./examples/ctr -root runs/ctr -servers 2 -trainers 2
//
// With Paddle's role variables set, it is one server, trainer or pipeline stage.
// See docs/guides/parameter-server.md.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/dustin/go-humanize"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/examples/internal/criteo"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/disk"
	"github.com/ckpt/ckpt/ps/server"
	"github.com/ckpt/ckpt/role"
)

// A job is the flags, which every process must share, and what they name.
type job struct {
	data, slots, cache string
	disk               string
	memory             uint64
	servers, trainers  int
	epochs, every      int64
	hidden, rows       int
	insecure           bool

	root        fs.FS
	network     network
	train, test []criteo.Example
	slotFiles   fs.FS
	passes      [][]string
}

func main() {
	var j job
	root := flag.String("root", "runs/ctr", "path or URL that holds the checkpoints")
	flag.StringVar(&j.data, "data", "", "`file` of Criteo rows, whose last fifth is the test set (default: generated rows)")
	flag.StringVar(&j.slots, "slots", "", "path or URL of a `folder` of slot-format files: one for each pass, and the test set last")
	flag.Func("memory", "budget for each server's embeddings, such as 512MiB", func(text string) (err error) {
		j.memory, err = humanize.ParseBytes(text)
		if err == nil && j.memory == 0 {
			return errors.New("a budget of 0 holds no row")
		}
		return err
	})
	flag.StringVar(&j.disk, "disk", "", "local `folder` for the embeddings beyond -memory")
	flag.IntVar(&j.rows, "rows", 5000, "how many rows to generate")
	flag.IntVar(&j.servers, "servers", 1, "parameter servers, unless the environment lists them")
	flag.IntVar(&j.trainers, "trainers", 1, "trainers, unless the environment counts them")
	flag.Int64Var(&j.epochs, "epochs", 1, "passes over the training rows")
	flag.Int64Var(&j.every, "every", 20, "`steps` between checkpoints")
	flag.IntVar(&j.hidden, "hidden", 400, "`width` of the hidden layers")
	flag.StringVar(&j.cache, "cache", "", "train embeddings in a cache between checkpoints: host or cuda")
	flag.BoolVar(&j.insecure, "insecure", false, "let servers and caches listen beyond loopback, open to anyone who can reach them")
	flag.Parse()
	if err := j.checkFlags(); err != nil {
		fmt.Fprintln(os.Stderr, "ctr:", err)
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := j.run(ctx, *root)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "ctr:", err)
		os.Exit(1)
	}
}

func (j *job) checkFlags() error {
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q", flag.Arg(0))
	case min(j.servers, j.trainers, j.hidden, j.rows) < 1 || min(j.epochs, j.every) < 1:
		return errors.New("-servers, -trainers, -hidden, -rows, -epochs and -every must be at least 1")
	case j.data != "" && j.slots != "":
		return errors.New("give -data or -slots, not both")
	case j.cache != "" && backends[j.cache] == nil:
		return fmt.Errorf("-cache is %q, want host or cuda", j.cache)
	}
	return nil
}

func (j *job) run(ctx context.Context, root string) error {
	me, err := role.Detect(role.Options{})
	if err != nil {
		return err
	}
	fsys, closeFS, err := fsurl.Open(ctx, root)
	if err != nil {
		return err
	}
	defer func() { _ = closeFS() }()
	j.root, j.network = fsys, newNetwork(j.hidden)
	if me.Kind == role.Server {
		listener, err := net.Listen("tcp", me.Servers[me.Rank])
		if err != nil {
			return err
		}
		return j.serve(ctx, listener, me.Servers, me.Rank, me.Workers)
	}

	if j.slots == "" {
		err = j.readData()
	} else {
		var closeSlots func() error
		j.slotFiles, closeSlots, err = fsurl.Open(ctx, j.slots)
		if err != nil {
			return err
		}
		defer func() { _ = closeSlots() }()
		err = j.findPasses(ctx)
	}
	if err != nil {
		return err
	}
	if len(me.Servers) == 0 && me.WorldSize == 1 {
		return j.runEveryRole(ctx)
	}
	p, err := placeOf(me)
	if err != nil {
		return err
	}
	return j.work(ctx, me.Servers, p)
}

func (j *job) readData() (err error) {
	var examples []criteo.Example
	if j.data == "" {
		examples = criteo.Generate(j.rows)
	} else {
		examples, err = criteo.Read(j.data)
		if err != nil {
			return err
		}
	}
	if len(examples) < 5 {
		return fmt.Errorf("%d rows are too few to hold back a fifth for testing", len(examples))
	}
	split := len(examples) - len(examples)/5
	j.train, j.test = examples[:split], examples[split:]
	return nil
}

// runEveryRole is the whole job in one process, over loopback.
func (j *job) runEveryRole(ctx context.Context) error {
	var listeners []net.Listener
	var addresses []string
	for range j.servers {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return err
		}
		defer listener.Close()
		listeners, addresses = append(listeners, listener), append(addresses, listener.Addr().String())
	}

	// A signal reaches only the servers, which save at the end of a step. Their
	// exit then stops the trainers.
	group, running := errgroup.WithContext(context.WithoutCancel(ctx))
	serving, stopServing := context.WithCancel(ctx)
	defer stopServing()
	context.AfterFunc(running, stopServing)
	for i, listener := range listeners {
		group.Go(func() error {
			if err := j.serve(serving, listener, addresses, i, j.trainers); err != nil {
				return err
			}
			return context.Cause(ctx)
		})
	}
	for i := range j.trainers {
		group.Go(func() error {
			return j.work(running, addresses, place{rank: i, lane: i, lanes: j.trainers, embeds: true, dense: true})
		})
	}
	return group.Wait()
}

// The names of the tables.
const (
	embeddingTable = "embeddings"
	weightTable    = "weights"
)

// embeddingConfig makes an embedding a row's scalar weight and nine more values.
func (j *job) embeddingConfig() ps.SparseConfig {
	config := ps.SparseConfig{Dim: embeddingWidth - 1, Mode: ps.Sync, Seed: 1, Memory: int64(j.memory)}
	if j.disk != "" {
		config.Disk = disk.Folder(j.disk)
	}
	return config
}

func (j *job) weightConfig() ps.DenseConfig {
	return ps.DenseConfig{
		Size:         j.network.size(),
		Mode:         ps.Sync,
		Initializer:  ps.Uniform(1, -0.05, 0.05),
		Optimizer:    ps.Adam,
		LearningRate: 0.001,
	}
}

// serve runs one server until the trainers stop it or ctx is done.
func (j *job) serve(ctx context.Context, listener net.Listener, addresses []string, index, trainers int) error {
	s, err := server.Open(ctx, j.root, server.Options{
		Sparse:      map[string]ps.SparseConfig{embeddingTable: j.embeddingConfig()},
		Dense:       map[string]ps.DenseConfig{weightTable: j.weightConfig()},
		Servers:     addresses,
		Index:       index,
		Trainers:    trainers,
		Checkpoints: checkpoint.Options{Keep: checkpoint.Policy{Last: 3}, Deltas: true},
		Insecure:    j.insecure,
		Logger:      slog.With("server", index),
	})
	if err != nil {
		return err
	}
	return s.Serve(ctx, listener)
}
