// Package mesh connects the caches of a group over gRPC, each to every other. A [Mesh] is a
// [gpu.Exchange], with the parameter servers' rules for TLS and tokens.
package mesh

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/internal/rpc"
)

// failedCloseWait is how long Close lets the others learn why a mesh has failed.
const failedCloseWait = time.Second

// A Mesh is one worker's links to the others. After a failure it stays failed: close it, and
// have all workers join a new one.
type Mesh struct {
	opts   Options
	server *grpc.Server
	life   context.Context
	end    context.CancelCauseFunc
	closed sync.Once

	// changed is signalled after any change to the fields below, or to those of a link.
	changed chan struct{}
	mu      sync.Mutex
	links   []*link // by worker; nil for this one, and for those that have yet to join
	failure error
	lent    []*[]byte // the messages that the last round returned
}

// Place implements [gpu.Exchange].
func (m *Mesh) Place() (worker, workers int) { return m.opts.Worker, len(m.opts.Workers) }

// AllToAll implements [gpu.Exchange].
func (m *Mesh) AllToAll(ctx context.Context, messages [][]byte) ([][]byte, error) {
	if len(messages) != len(m.opts.Workers) {
		return nil, fmt.Errorf("%d messages for %d workers", len(messages), len(m.opts.Workers))
	}
	if err := m.post(messages); err != nil {
		return nil, err
	}
	err := m.await(ctx, "gave no answer", func(l *link) bool { return len(l.inbox) > 0 && !l.isSending })
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	received := make([][]byte, len(messages))
	for worker, l := range m.links {
		if l == nil {
			received[worker] = messages[worker]
			continue
		}
		received[worker], m.lent, l.inbox = *l.inbox[0], append(m.lent, l.inbox[0]), l.inbox[1:]
	}
	return received, nil
}

func (m *Mesh) post(messages [][]byte) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.failure != nil {
		return m.failure
	}
	for _, message := range m.lent {
		rpc.Buffers.Put(message)
	}
	m.lent = m.lent[:0]
	for worker, l := range m.links {
		if l != nil && l.err == nil {
			l.isSending = true
			l.outbox <- frame{kind: lastPiece, data: messages[worker]}
		}
	}
	return nil
}

// update changes what await looks at.
func (m *Mesh) update(change func()) {
	m.mu.Lock()
	change()
	m.mu.Unlock()
	select {
	case m.changed <- struct{}{}:
	default:
	}
}

// await waits until every link is ready, or else fails the mesh. lateness says what the
// workers have done that are not ready in time.
func (m *Mesh) await(ctx context.Context, lateness string, isReady func(*link) bool) error {
	deadline := time.NewTimer(m.opts.Timeout)
	defer deadline.Stop()
	for isLate := false; ; {
		missing, err := m.missing(isReady)
		switch {
		case err != nil:
			return m.fail(err)
		case len(missing) == 0:
			return nil
		case isLate:
			return m.fail(fmt.Errorf("%w: %s %s within %v", gpu.ErrWorkerLost, strings.Join(missing, " and "), lateness, m.opts.Timeout))
		}
		select {
		case <-m.changed:
		case <-deadline.C:
			isLate = true
		case <-ctx.Done():
			return m.fail(context.Cause(ctx))
		case <-m.life.Done():
			return m.fail(context.Cause(m.life))
		}
	}
}

// missing names the workers that are not ready, or says why one never will be.
func (m *Mesh) missing(isReady func(*link) bool) (names []string, _ error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for worker, l := range m.links {
		switch {
		case worker == m.opts.Worker || l != nil && isReady(l):
		case l != nil && l.err != nil && len(l.inbox) == 0:
			return nil, l.err
		default:
			names = append(names, m.name(worker))
		}
	}
	return names, nil
}

func (m *Mesh) name(worker int) string {
	return fmt.Sprintf("worker %d at %s", worker, m.opts.Workers[worker])
}

// fail ends the mesh and tells the others why, so that they blame the same worker.
func (m *Mesh) fail(cause error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.failure == nil {
		m.failure = cause
		reason := strings.TrimPrefix(cause.Error(), gpu.ErrWorkerLost.Error()+": ")
		for _, l := range m.links {
			if l != nil {
				l.outbox <- frame{kind: farewell, data: []byte(reason)}
			}
		}
	}
	return m.failure
}

var errClosed = errors.New("the mesh was closed")

// Close leaves the group and closes the listener. It first lets the others receive what was sent.
// A call in progress fails. It may be repeated.
func (m *Mesh) Close() {
	m.closed.Do(func() {
		wait := failedCloseWait
		if err := m.fail(errClosed); errors.Is(err, errClosed) {
			wait = m.opts.Timeout
		}
		patience, stop := context.WithTimeout(m.life, wait)
		defer stop()
		for _, l := range m.links { // which no longer change
			if l != nil {
				select {
				case <-l.ended:
				case <-patience.Done():
				}
			}
		}
		m.end(errClosed)
		m.server.Stop()
	})
}
