// Package target connects to a running job's parameter servers, from settings that name files.
package target

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/ckpt/ckpt/ps/client"
)

// A Job is where the servers are, and what lets a client in.
type Job struct {
	Servers   []string `json:"servers"`
	TokenFile string   `json:"token_file"`
	// TLS is implied by the files below. Without CA the system's roots verify the servers.
	TLS  bool   `json:"tls"`
	CA   string `json:"ca"`
	Cert string `json:"cert"`
	Key  string `json:"key"`
}

// Dial connects as one trainer.
func (j Job) Dial(ctx context.Context, trainer int, timeout time.Duration) (*client.Client, error) {
	opts := client.Options{Trainer: trainer, Timeout: timeout}
	var err error
	if j.TokenFile != "" {
		opts.Token, err = ReadToken(j.TokenFile)
		if err != nil {
			return nil, fmt.Errorf("token file: %w", err)
		}
	}
	if j.TLS || j.CA != "" || j.Cert != "" || j.Key != "" {
		opts.TLS, err = j.loadTLS()
		if err != nil {
			return nil, fmt.Errorf("tls: %w", err)
		}
	}
	var servers []string
	for _, address := range j.Servers {
		servers = append(servers, strings.TrimSpace(address))
	}
	return client.Dial(ctx, servers, opts)
}

func (j Job) loadTLS() (config *tls.Config, err error) {
	config = &tls.Config{}
	if (j.Cert == "") != (j.Key == "") {
		return nil, errors.New("a client certificate and its key go together")
	}
	if j.Cert != "" {
		cert, err := tls.LoadX509KeyPair(j.Cert, j.Key)
		if err != nil {
			return nil, err
		}
		config.Certificates = []tls.Certificate{cert}
	}
	if j.CA != "" {
		config.RootCAs, err = ReadAuthority(j.CA)
	}
	return config, err
}

// ReadToken returns the text of a file, without what editors put around it.
func ReadToken(path string) (string, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	token := strings.TrimSpace(strings.TrimPrefix(string(text), "\ufeff"))
	if token == "" {
		return "", fmt.Errorf("%s is empty", path)
	}
	return token, nil
}

// ReadAuthority returns the certificates in a PEM file.
func ReadAuthority(path string) (*x509.CertPool, error) {
	pem, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	authority := x509.NewCertPool()
	added := authority.AppendCertsFromPEM(pem)
	if !added {
		return nil, fmt.Errorf("%s holds no PEM certificate", path)
	}
	return authority, nil
}
