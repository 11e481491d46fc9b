package serve

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"go.yaml.in/yaml/v3"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/target"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/disk"
	"github.com/ckpt/ckpt/ps/server"
)

// A Config is the configuration file. docs/reference/settings.md describes each key.
//
// A 0 that has no meaning is refused, as is a fraction where a whole number belongs. Values
// such as sync may be in any letter case, but keys may not. A bare name in best_by means the
// lowest value, or with maximize the highest. Exports must not overlap Root.
type Config struct {
	Root    string                    `yaml:"root"`
	Exports string                    `yaml:"exports"`
	Dense   map[string]ps.DenseConfig `yaml:"dense"`
	Sparse  map[string]sparseTable    `yaml:"sparse"`

	Servers       []string `yaml:"servers"`
	Trainers      int      `yaml:"trainers"`
	Listen        string   `yaml:"listen"`
	MetricsListen string   `yaml:"metrics_listen"`

	Keep     keep `yaml:"keep"`
	Compress bool `yaml:"compress"`
	Deltas   bool `yaml:"deltas"`
	MaxChain int  `yaml:"max_chain"`

	TLS       *tlsFiles `yaml:"tls"`
	TokenFile string    `yaml:"token_file"`
	Insecure  bool      `yaml:"insecure"`

	MaxMessageSize string        `yaml:"max_message_size"`
	Timeout        time.Duration `yaml:"timeout"`
	StuckAfter     time.Duration `yaml:"stuck_after"`
	FollowInterval time.Duration `yaml:"follow_interval"`
}

// A sparseTable is a ps.SparseConfig with the settings that only this server has.
type sparseTable struct {
	ps.SparseConfig `yaml:",inline"`
	Budget          string `yaml:"memory,omitempty"`
	Folder          string `yaml:"disk,omitempty"`
}

// SparseTables returns the settings of each sparse table.
func (c Config) SparseTables() (map[string]ps.SparseConfig, error) {
	tables := map[string]ps.SparseConfig{}
	for name, table := range c.Sparse {
		if table.Budget != "" {
			size, err := humanize.ParseBytes(table.Budget)
			if err != nil || size == 0 || size > math.MaxInt64 {
				return nil, fmt.Errorf("table %q: memory is %q, want a size such as 512MiB", name, table.Budget)
			}
			table.Memory = int64(size)
		}
		if table.Folder != "" {
			if strings.Contains(table.Folder, "://") || strings.ContainsAny(table.Folder[:1], "~$") {
				return nil, fmt.Errorf("table %q: disk is %q, want the path of a local folder, with no ~ or variable", name, table.Folder)
			}
			table.Disk = disk.Folder(table.Folder)
		}
		tables[name] = table.SparseConfig
	}
	return tables, nil
}

// keep has the rules by name, as [checkpoint.Policy.Set] takes them. The file may also turn a rule
// off with zero, and give the direction of best_by apart, as maximize.
type keep map[string]string

func (k keep) policy() (policy checkpoint.Policy, err error) {
	var maximize *bool
	if err := yaml.Unmarshal([]byte(k["maximize"]), &maximize); err != nil {
		return policy, fmt.Errorf("maximize is %q, want true or false", k["maximize"])
	}
	direction := ":min"
	if maximize != nil && *maximize {
		direction = ":max"
	}
	for name, text := range k {
		if name == "maximize" || slices.Contains([]string{"", "0", "0s", "0m", "0h", "0d"}, text) {
			continue
		}
		err := policy.Set(name, text)
		if err != nil && name == "best_by" {
			err = policy.Set(name, text+direction)
		}
		if err != nil {
			return policy, fmt.Errorf("%s is %q: %w", name, text, err)
		}
	}
	if maximize != nil && policy.BestBy != "" && *maximize != policy.Maximize {
		return policy, errors.New("best_by and maximize contradict each other")
	}
	return policy, nil
}

type tlsFiles struct {
	Cert        string `yaml:"cert"`
	Key         string `yaml:"key"`
	CA          string `yaml:"ca"`
	ClientCerts bool   `yaml:"client_certs"`
}

// ReadConfig reads a YAML or JSON file. A key it does not know is an error.
func ReadConfig(path string) (Config, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return Config{}, err
	}
	var config Config
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	decoder.KnownFields(true)
	if err := decoder.Decode(&config); errors.Is(err, io.EOF) {
		return Config{}, fmt.Errorf("%s is empty", path)
	} else if err != nil {
		return Config{}, fmt.Errorf("%s: %w", path, inFileTerms(err))
	}
	var rest any
	if err := decoder.Decode(&rest); rest != nil || err != nil && !errors.Is(err, io.EOF) {
		return Config{}, fmt.Errorf("%s holds more than one document", path)
	}
	if err := config.takeAsWritten(text); err != nil {
		return Config{}, fmt.Errorf("%s: %w", path, err)
	}
	return config, nil
}

// options returns all that the file alone decides.
func (c Config) options() (server.Options, error) {
	opts := server.Options{
		Dense:       c.Dense,
		Servers:     c.Servers,
		Trainers:    c.Trainers,
		Checkpoints: checkpoint.Options{Compress: c.Compress, Deltas: c.Deltas, MaxChain: c.MaxChain},
		Insecure:    c.Insecure,
		Timeout:     c.Timeout,
		StuckAfter:  c.StuckAfter,
	}
	var err error
	opts.Sparse, err = c.SparseTables()
	if err != nil {
		return opts, err
	}
	opts.Checkpoints.Keep, err = c.Keep.policy()
	if err != nil {
		return opts, fmt.Errorf("keep: %w", err)
	}
	if c.MaxMessageSize != "" {
		size, err := humanize.ParseBytes(c.MaxMessageSize)
		if err != nil || size == 0 || size > math.MaxInt32 {
			return opts, fmt.Errorf("max_message_size is %q, want a size under 2GiB such as 256MiB", c.MaxMessageSize)
		}
		opts.MaxMessageBytes = int(size)
	}
	if c.TokenFile != "" {
		opts.Token, err = target.ReadToken(c.TokenFile)
		if err != nil {
			return opts, fmt.Errorf("token_file: %w", err)
		}
	}
	if c.TLS != nil {
		opts.TLS, opts.PeerTLS, err = c.TLS.load()
		if err != nil {
			return opts, fmt.Errorf("tls: %w", err)
		}
	}
	return opts, nil
}

// load returns the settings for accepting calls, and for calling other servers.
func (f tlsFiles) load() (accept, call *tls.Config, err error) {
	if f.Cert == "" || f.Key == "" {
		return nil, nil, errors.New("cert and key are both needed")
	}
	if f.ClientCerts && f.CA == "" {
		// The system's roots would let in anyone who owns a public certificate.
		return nil, nil, errors.New("client_certs needs ca")
	}
	cert, err := tls.LoadX509KeyPair(f.Cert, f.Key)
	if err != nil {
		return nil, nil, err
	}
	var authority *x509.CertPool
	if f.CA != "" {
		authority, err = target.ReadAuthority(f.CA)
		if err != nil {
			return nil, nil, err
		}
	}
	accept = &tls.Config{Certificates: []tls.Certificate{cert}}
	if f.ClientCerts {
		accept.ClientAuth, accept.ClientCAs = tls.RequireAndVerifyClientCert, authority
	}
	return accept, &tls.Config{Certificates: []tls.Certificate{cert}, RootCAs: authority}, nil
}
