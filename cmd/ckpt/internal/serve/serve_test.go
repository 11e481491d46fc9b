package serve

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/server"
	"github.com/ckpt/ckpt/role"
	"github.com/ckpt/ckpt/trainstatus"
)

const table = "dense: {w: {size: 4, optimizer: sum}}\n"

func write(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func environment(variables map[string]string) role.Options {
	return role.Options{Getenv: func(name string) string { return variables[name] }}
}

// start runs a server until the test ends, or returns why it did not start.
func start(t *testing.T, root, text string, place role.Options) (Ready, error) {
	config, err := ReadConfig(write(t, text))
	if err != nil {
		return Ready{}, err
	}
	config.Root = root
	ctx, stop := context.WithCancel(context.Background())
	ready, exited := make(chan Ready, 1), make(chan error, 1)
	go func() {
		defer close(exited)
		exited <- Run(ctx, config, place, slog.New(slog.DiscardHandler), func(r Ready) error { ready <- r; return nil })
	}()
	t.Cleanup(func() {
		stop()
		require.NoError(t, <-exited)
	})
	select {
	case r := <-ready:
		return r, nil
	case err := <-exited:
		return Ready{}, err
	}
}

// certificate makes a self-signed one for 127.0.0.1. It returns the YAML that names
// its files, and a client configuration that trusts and presents it.
func certificate(t *testing.T) (files string, config *tls.Config) {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(private)
	require.NoError(t, err)
	f := tlsFiles{
		Cert: write(t, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}))),
		Key:  write(t, string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}))),
	}
	f.CA = f.Cert
	_, config, err = f.load()
	require.NoError(t, err)
	return fmt.Sprintf("cert: %q, key: %q, ca: %q", f.Cert, f.Key, f.CA), config
}

func freeAddresses(t *testing.T) []string {
	var addresses []string
	for range 2 {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer listener.Close()
		addresses = append(addresses, listener.Addr().String())
	}
	return addresses
}

// pushAndSave involves both servers, and their calls to one another.
func pushAndSave(t *testing.T, addresses []string, opts client.Options) error {
	opts.Timeout = 300 * time.Millisecond
	c, err := client.Dial(t.Context(), addresses, opts)
	if err != nil {
		return err
	}
	defer c.Close()
	dense, err := c.Dense("w")
	require.NoError(t, err)
	require.NoError(t, dense.Push(t.Context(), []float32{1, 2, 3, 4}))
	_, err = c.Save(t.Context(), trainstatus.Status{Step: 1})
	return err
}

func startPair(t *testing.T, settings string) (addresses []string, first Ready) {
	root, addresses := t.TempDir(), freeAddresses(t)
	text := table + settings + fmt.Sprintf("servers: [%q, %q]\nmetrics_listen: 127.0.0.1:0\n", addresses[0], addresses[1])
	first, err := start(t, root, text, environment(map[string]string{"CKPT_RANK": "0"}))
	require.NoError(t, err)
	_, err = start(t, root, text, environment(map[string]string{"KUBERNETES_SERVICE_HOST": "set", "HOSTNAME": "ps-1"}))
	require.NoError(t, err)
	return addresses, first
}

func TestTLSWithAToken(t *testing.T) {
	files, trusting := certificate(t)
	trusting.Certificates = nil
	_, stranger := certificate(t)
	addresses, first := startPair(t, fmt.Sprintf("tls: {%s}\ntoken_file: %q\n", files, write(t, "secret\r\n")))

	require.NoError(t, pushAndSave(t, addresses, client.Options{TLS: trusting, Token: "secret"}))
	require.ErrorContains(t, pushAndSave(t, addresses, client.Options{TLS: trusting}), "token is missing or wrong")
	require.ErrorContains(t, pushAndSave(t, addresses, client.Options{TLS: trusting, Token: "secre"}), "token is missing or wrong")
	require.ErrorContains(t, pushAndSave(t, addresses, client.Options{TLS: stranger, Token: "secret"}), "certificate")
	require.ErrorContains(t, pushAndSave(t, addresses, client.Options{Token: "secret"}), "unreachable")

	conn, err := grpc.NewClient(first.Address, grpc.WithTransportCredentials(credentials.NewTLS(trusting)))
	require.NoError(t, err)
	defer conn.Close()
	health, err := grpc_health_v1.NewHealthClient(conn).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
	require.NoError(t, err)
	require.Equal(t, grpc_health_v1.HealthCheckResponse_SERVING, health.Status)

	scrape := func(token string) string {
		req, err := http.NewRequest(http.MethodGet, "https://"+first.Metrics+"/metrics", nil)
		require.NoError(t, err)
		req.Header.Set("Authorization", "Bearer "+token)
		reply, err := (&http.Transport{TLSClientConfig: trusting, DisableKeepAlives: true}).RoundTrip(req)
		require.NoError(t, err)
		defer reply.Body.Close()
		page, err := io.ReadAll(reply.Body)
		require.NoError(t, err)
		return string(page)
	}
	require.Equal(t, "the token is missing or wrong\n", scrape("other"))
	for _, line := range []string{
		`ckpt_ps_call_seconds_count{code="OK",method="PushDense"} 1`,
		`ckpt_ps_table_rows{table="w"} 3`,
		`ckpt_ps_checkpoint_number 1`,
		`ckpt_ps_unsaved_changes 0`,
	} {
		require.Contains(t, scrape("secret"), "\n"+line+"\n")
	}
}

func TestClientCertificates(t *testing.T) {
	files, known := certificate(t)
	_, stranger := certificate(t)
	addresses, _ := startPair(t, fmt.Sprintf("tls: {%s, client_certs: true}\n", files))
	require.NoError(t, pushAndSave(t, addresses, client.Options{TLS: known}))
	require.Error(t, pushAndSave(t, addresses, client.Options{TLS: &tls.Config{RootCAs: known.RootCAs}}))
	require.Error(t, pushAndSave(t, addresses, client.Options{TLS: &tls.Config{RootCAs: known.RootCAs, Certificates: stranger.Certificates}}))
}

func TestPaddleVariablesWinOverTheFile(t *testing.T) {
	opts := server.Options{Servers: []string{"file:1"}, Trainers: 9}
	variables := map[string]string{
		"TRAINING_ROLE": "PSERVER", "PADDLE_PSERVERS_IP_PORT_LIST": "127.0.0.1:1,127.0.0.1:2",
		"POD_IP": "127.0.0.1", "PADDLE_PORT": "2", "PADDLE_TRAINERS_NUM": "3", "PADDLE_TRAINER_ID": "0",
	}
	require.NoError(t, findPlace(&opts, environment(variables)))
	require.Equal(t, server.Options{Servers: []string{"127.0.0.1:1", "127.0.0.1:2"}, Index: 1, Trainers: 3}, opts)

	variables["TRAINING_ROLE"] = "TRAINER"
	require.ErrorContains(t, findPlace(&opts, environment(variables)), "a server needs PSERVER")
	require.ErrorContains(t, findPlace(&opts, environment(nil)), "rank")
}

func TestBadFiles(t *testing.T) {
	files, _ := certificate(t)
	for want, text := range map[string]string{
		"is empty":                     "",
		`unknown key "lisen"`:          table + "lisen: x",
		`unknown key "dims"`:           "sparse: {t: {dims: 3}}",
		"more than one document":       table + "---\ntrainers: 2",
		`table "w"`:                    "dense: {w: {size: 4, optimizer: magic}}\nlisten: 127.0.0.1:0",
		"max_message_size is":          table + "max_message_size: lots",
		"contradict":                   table + "keep: {best: 1, best_by: 'auc:max', maximize: false}",
		"the keep rules are":           table + "keep: {lats: 1}",
		`within is "48"`:               table + "keep: {within: 48}",
		`within is "-1h"`:              table + "keep: {within: -1h}",
		"token_file: ":                 table + fmt.Sprintf("token_file: %q", write(t, "\n")),
		"cert and key are both needed": table + "tls: {cert: x}",
		"client_certs needs ca":        table + "tls: {cert: x, key: y, client_certs: true}",
		`disk is "~/rows"`:             "sparse: {t: {memory: 64MiB, disk: ~/rows}}",
		`disk is "$TMP/rows"`:          "sparse: {t: {memory: 64MiB, disk: $TMP/rows}}",
		`disk is "s3://b/rows"`:        "sparse: {t: {memory: 64MiB, disk: 's3://b/rows'}}",
		"missing port":                 table + "listen: localhost",
		"no tables":                    "tls: {" + files + "}",
	} {
		_, err := start(t, t.TempDir(), text, environment(nil))
		require.ErrorContains(t, err, want)
	}
}

func TestKeepRulesReachThePolicy(t *testing.T) {
	for text, within := range map[string]time.Duration{"7d": 168 * time.Hour, "1h30m": 90 * time.Minute, "0s": 0, "null": 0} {
		rules := "last: 1, best: 2, best_by: auc, maximize: true, unscored: 3, every: 4, within: " + text
		config, err := ReadConfig(write(t, "keep: {"+rules+"}"))
		require.NoError(t, err)
		opts, err := config.options()
		require.NoError(t, err)
		want := checkpoint.Policy{Last: 1, Best: 2, BestBy: "auc", Maximize: true, Unscored: 3, Every: 4, Within: within}
		require.Equal(t, want, opts.Checkpoints.Keep)
	}
}

func TestTheStatefulSetsFileIsValid(t *testing.T) {
	manifest, err := os.ReadFile("../../../../examples/deploy/parameter-server.yaml")
	require.NoError(t, err)
	var configMap struct{ Data map[string]string }
	require.NoError(t, yaml.Unmarshal(manifest, &configMap))
	config, err := ReadConfig(write(t, configMap.Data["serve.yaml"]))
	require.NoError(t, err)
	require.NotEmpty(t, config.TokenFile)
	require.NotNil(t, config.TLS)

	// Its tables, on one server that needs none of the cluster's names or secrets.
	tables, err := yaml.Marshal(map[string]any{"dense": config.Dense, "sparse": config.Sparse, "keep": config.Keep, "listen": "127.0.0.1:0"})
	require.NoError(t, err)
	_, err = start(t, t.TempDir(), string(tables), environment(nil))
	require.NoError(t, err)
}

func TestTheManualsFileIsValid(t *testing.T) {
	text := testenv.Snippets(t, "../../../../docs/reference/settings.md", "yaml")[0]
	_, err := start(t, t.TempDir(), text+"listen: 127.0.0.1:0\n", environment(nil))
	require.NoError(t, err)
}
