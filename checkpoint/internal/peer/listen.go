package peer

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"math/big"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/ckpt/ckpt/internal/wait"
)

type endpoint struct {
	card        Card
	certificate tls.Certificate
	listener    net.Listener
	// ctx ends with Close.
	ctx     context.Context
	cancel  context.CancelFunc
	serving sync.WaitGroup
	cards   []Card

	mu   sync.Mutex
	idle map[int][]*wire // by rank
}

// Listen takes a free port on one address of this host, which is found by its name if address is empty.
// Callers wait until Admit.
func Listen(ctx context.Context, address string) (Endpoint, error) {
	public, secret, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, secret)
	if err != nil {
		return nil, err
	}
	if address == "" {
		address = findOwnAddress(ctx)
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(address, "0"))
	if err != nil {
		return nil, fmt.Errorf("listen for the other hosts' copies: %w", err)
	}
	if listener.Addr().(*net.TCPAddr).IP.IsUnspecified() {
		_ = listener.Close()
		return nil, fmt.Errorf("the other hosts cannot reach this one at %s; name one of its addresses", address)
	}
	e := &endpoint{
		card: Card{listener.Addr().String(), public}, listener: listener, idle: map[int][]*wire{},
		certificate: tls.Certificate{Certificate: [][]byte{certificate}, PrivateKey: secret},
	}
	e.ctx, e.cancel = context.WithCancel(context.Background())
	return e, nil
}

// findOwnAddress prefers the address that the host's name stands for, unless that is a loopback, as on Debian.
func findOwnAddress(ctx context.Context) string {
	name, _ := os.Hostname()
	named, _ := net.DefaultResolver.LookupIP(ctx, "ip", name)
	assigned, _ := net.InterfaceAddrs()
	var usable []net.IP
	for _, address := range assigned {
		if network, ok := address.(*net.IPNet); ok && network.IP.IsGlobalUnicast() {
			usable = append(usable, network.IP)
		}
	}
	for _, ip := range named {
		if slices.ContainsFunc(usable, ip.Equal) {
			return ip.String()
		}
	}
	return append(usable, net.IPv4(127, 0, 0, 1))[0].String()
}

func (e *endpoint) Card() Card { return e.card }

// config trusts keys, and so no authority, name or date.
func (e *endpoint) config(isTrusted func(key ed25519.PublicKey) bool) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{e.certificate}, SessionTicketsDisabled: true,
		ClientAuth: tls.RequireAnyClientCert, InsecureSkipVerify: true, DynamicRecordSizingDisabled: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if len(state.PeerCertificates) > 0 {
				if key, ok := state.PeerCertificates[0].PublicKey.(ed25519.PublicKey); ok && isTrusted(key) {
					return nil
				}
			}
			return errors.New("the other end is not of this launch")
		},
	}
}

func (e *endpoint) Admit(cards []Card, handler Handler) {
	e.cards = cards
	keys := map[string]bool{}
	for _, card := range cards {
		keys[string(card.Key)] = true
	}
	config := e.config(func(key ed25519.PublicKey) bool { return keys[string(key)] })
	e.serving.Go(func() {
		for e.ctx.Err() == nil {
			conn, err := e.listener.Accept()
			if err != nil {
				_ = wait.Sleep(e.ctx, 100*time.Millisecond) // it may be out of descriptors for now
				continue
			}
			e.serving.Go(func() { e.serve(tls.Server(conn, config), handler) })
		}
	})
}

func (e *endpoint) serve(conn *tls.Conn, handler Handler) {
	defer conn.NetConn().Close()
	defer context.AfterFunc(e.ctx, func() { _ = conn.NetConn().Close() })()
	_ = conn.SetDeadline(time.Now().Add(Patience))
	err := conn.Handshake()
	for w := newWire(conn); err == nil; {
		err = e.answer(w, handler)
	}
}

func (e *endpoint) answer(w *wire, handler Handler) error {
	w.isIdle = true
	op, err := w.receiveBytes()
	w.isIdle = false
	if err != nil {
		return err
	}
	args, err := w.receiveBytes()
	if err != nil {
		return err
	}
	body := &stream{wire: w}
	reply, refusal := handler(e.ctx, Request{string(op), args, body})
	if reply != nil {
		defer reply.Close()
	}
	if _, err := io.Copy(io.Discard, body); err != nil {
		return err
	}
	if refusal != nil {
		w.sendBytes([]byte(refusal.Error()))
		return w.sendLast(nil)
	}
	w.sendBytes(nil)
	return w.sendLast(reply)
}

func (e *endpoint) Close() {
	e.cancel()
	_ = e.listener.Close()
	e.serving.Wait()
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, wires := range e.idle {
		for _, w := range wires {
			w.close()
		}
	}
	clear(e.idle)
}
