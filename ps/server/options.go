package server

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"regexp"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/rpc"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/trainers"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// Options configure one server. All servers of a job must have the same tables,
// Trainers and MaxMessageBytes, and as many Servers.
type Options struct {
	// Dense and Sparse are the tables. Each is saved as a part under its name.
	Dense  map[string]ps.DenseConfig
	Sparse map[string]ps.SparseConfig

	// Servers holds every server's host:port, and Index is this one's position.
	// A lone server may leave both zero.
	Servers []string
	Index   int
	// Trainers is how many clients meet at a barrier. The default is 1.
	Trainers int

	// Checkpoints sets retention, compression and deltas. The server fills in Ranks.
	Checkpoints checkpoint.Options
	// Exports receives serving exports, as checkpoints. Nil refuses them.
	Exports fs.FS

	// TLS secures what this server accepts. With ClientAuth set to
	// RequireAndVerifyClientCert it also identifies the caller.
	TLS *tls.Config
	// PeerTLS secures this server's calls to the others.
	PeerTLS *tls.Config
	// Token, if set, must accompany every call but a health check.
	Token string
	// Insecure allows listening beyond loopback without TLS, or with TLS but
	// neither a token nor client certificates.
	Insecure bool

	// MaxMessageBytes limits a request or a reply, and so one server's share of
	// a dense table. The default is 256 MiB.
	MaxMessageBytes int
	// Timeout bounds each wait for trainers or other servers. The default is 10 minutes.
	Timeout time.Duration
	// StuckAfter is how long a job may wait, stay interrupted or hear nothing from a
	// trainer before health checks and metrics call it stuck. The default is half of Timeout.
	StuckAfter time.Duration
	// Logger receives loads, saves, exports and interruptions. Nil discards them.
	Logger *slog.Logger
}

// CheckAddress returns an error unless these options are safe to serve on host:port.
func (o Options) CheckAddress(address string) error {
	return rpc.CheckAddress(address, o.TLS, o.Token, o.Insecure)
}

func (o Options) withDefaults() Options {
	if len(o.Servers) == 0 {
		o.Servers = []string{""}
	}
	o.Trainers = cmp.Or(o.Trainers, 1)
	o.MaxMessageBytes = cmp.Or(o.MaxMessageBytes, 256<<20)
	o.Timeout = cmp.Or(o.Timeout, rpc.DefaultTimeout)
	o.StuckAfter = cmp.Or(o.StuckAfter, o.Timeout/2)
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	o.Checkpoints.Logger = cmp.Or(o.Checkpoints.Logger, o.Logger)
	return o
}

const (
	minMessageBytes = 64 << 10
	maxTrainers     = 1 << 16
)

var tableName = regexp.MustCompile(`^[A-Za-z0-9_-][A-Za-z0-9_.-]{0,99}$`)

func (o Options) validateEndpoint() error {
	switch {
	case o.Index < 0 || o.Index >= len(o.Servers):
		return fmt.Errorf("there is no server %d among %d", o.Index, len(o.Servers))
	case o.MaxMessageBytes < minMessageBytes || o.MaxMessageBytes > math.MaxInt32:
		return fmt.Errorf("a message limit of %d bytes: want at least 64 KiB and under 2 GiB", o.MaxMessageBytes)
	case o.Timeout < 0 || o.StuckAfter < 0 || o.Checkpoints.MaxChain < 0:
		return errors.New("the timeouts and the chain limit must not be negative")
	}
	return rpc.CheckToken(o.Token)
}

func (o Options) validate() error {
	switch err := o.validateEndpoint(); {
	case len(o.Dense)+len(o.Sparse) == 0:
		return errors.New("no tables are configured")
	case err != nil:
		return err
	case o.Trainers < 1 || o.Trainers > maxTrainers:
		return fmt.Errorf("%d trainers: want 1 to %d", o.Trainers, maxTrainers)
	case o.TLS != nil && o.PeerTLS == nil && len(o.Servers) > 1:
		return errors.New("servers that use TLS need PeerTLS to call one another")
	}
	if err := o.Checkpoints.Keep.Validate(); err != nil {
		return err
	}
	for name, config := range o.Dense {
		if err := cmp.Or(checkTableName(name), o.checkDense(name, config)); err != nil {
			return fmt.Errorf("table %q: %w", name, err)
		}
	}
	for name, config := range o.Sparse {
		if err := cmp.Or(checkTableName(name), o.checkSparse(config)); err != nil {
			return fmt.Errorf("table %q: %w", name, err)
		}
	}
	return nil
}

func checkTableName(name string) error {
	if name == trainers.Part {
		return errors.New("the name is reserved")
	}
	if !tableName.MatchString(name) {
		return errors.New("a name has up to 100 letters, digits, '_', '-' and '.', and does not start with '.'")
	}
	return nil
}

func (o Options) checkDense(name string, config ps.DenseConfig) error {
	if _, taken := o.Sparse[name]; taken {
		return errors.New("it is both dense and sparse")
	}
	if err := config.Validate(); err != nil {
		return err
	}
	_, largestShare := ps.DenseRange(config.Size, ps.Place{Servers: len(o.Servers)})
	if largestShare > (o.MaxMessageBytes-wire.Envelope)/4 {
		return fmt.Errorf("%d weights on one server do not fit the message limit of %d bytes", largestShare, o.MaxMessageBytes)
	}
	return nil
}

func (o Options) checkSparse(config ps.SparseConfig) error {
	if err := config.Validate(); err != nil {
		return err
	}
	// The largest request for one key is a write-back, which carries two rows.
	if width := config.Layout().RowWidth; 8+2*4*width > o.MaxMessageBytes-wire.Envelope {
		return fmt.Errorf("rows of %d floats do not fit the message limit of %d bytes", width, o.MaxMessageBytes)
	}
	return nil
}

func (o Options) job() wire.Job {
	return wire.Job{
		Servers:         len(o.Servers),
		Trainers:        o.Trainers,
		MaxMessageBytes: o.MaxMessageBytes,
		Dense:           o.Dense,
		Sparse:          o.Sparse,
	}
}
