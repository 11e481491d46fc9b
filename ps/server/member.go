package server

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A member is one server's tables and session. It does what the leader asks.
type member struct {
	wire.UnsafeMemberServer
	root   fs.FS
	opts   Options
	job    []byte
	leader *leader // nil except on server 0

	life    context.Context
	leaving context.Context // done once the server is on its way out
	leave   context.CancelFunc

	// gate is shared by trainers' calls, and held alone to begin a session, load
	// or capture. So no call of an old session lands in a new one.
	gate    sync.RWMutex
	tables  atomic.Pointer[tables]
	session atomic.Pointer[session]

	changes       atomic.Int64 // calls that changed a table
	last          atomic.Pointer[lastCheckpoint]
	interruptions atomic.Int64
}

// A lastCheckpoint is the checkpoint last saved or loaded. Its number is 0 if there is none.
type lastCheckpoint struct {
	info    checkpoint.Info
	changes int64 // member.changes at the time
	loaded  bool
}

func newMember(life context.Context, root fs.FS, opts Options, job []byte) *member {
	m := &member{root: root, opts: opts, job: job, life: life}
	m.leaving, m.leave = context.WithCancel(life)
	return m
}

func (m *member) currentTables() tables { return *m.tables.Load() }

func (m *member) hasUnsavedChanges() bool { return m.changes.Load() != m.last.Load().changes }

func (m *member) sessionNamed(id string) (*session, error) {
	s := m.session.Load()
	if s == nil || s.id != id {
		return nil, wire.Interrupted("server %d has restarted or rolled back", m.opts.Index)
	}
	return s, nil
}

func (m *member) sessionOf(call *wire.Call) (*session, error) {
	if call == nil {
		return nil, wire.Refuse(errors.New("the request names no session"))
	}
	if int(call.Server) != m.opts.Index {
		return nil, wire.Refuse(fmt.Errorf("server %d was called as server %d: the addresses are out of order", m.opts.Index, call.Server))
	}
	if err := checkTrainer(call.Trainer, m.opts); err != nil {
		return nil, err
	}
	return m.sessionNamed(call.Session)
}

// runOnce is session.runOnce, in the session of call.
func (m *member) runOnce(ctx context.Context, call *wire.Call, fn func(*session) (*wire.Result, error)) (*wire.Result, error) {
	s, err := m.sessionOf(call)
	if err != nil {
		return nil, err
	}
	return s.runOnce(ctx, call, fn)
}

// withTables runs fn on the tables for a trainer of s.
func (m *member) withTables(s *session, fn func(tables) error) error {
	// The first check spares a stale caller the wait for a load.
	if err := s.err(); err != nil {
		return err
	}
	m.gate.RLock()
	defer m.gate.RUnlock()
	if err := s.err(); err != nil {
		return err
	}
	return fn(m.currentTables())
}

// withTrainersExcluded runs fn for the leader of the named session, while no trainer's call runs.
func (m *member) withTrainersExcluded(id string, fn func(*session) error) error {
	m.gate.Lock()
	defer m.gate.Unlock()
	s, err := m.sessionNamed(id)
	if err != nil {
		return err
	}
	err = fn(s)
	if s.storage.Err() != nil {
		return s.err()
	}
	return err
}

func (m *member) Interrupt(context.Context, *wire.Empty) (*wire.Empty, error) {
	if s := m.session.Load(); s != nil {
		s.interrupt(wire.Interrupted("another process has restarted, failed or is leaving"))
	}
	return &wire.Empty{}, nil
}

func (m *member) Begin(ctx context.Context, req *wire.BeginRequest) (*wire.Checkpoint, error) {
	if int(req.Server) != m.opts.Index || !bytes.Equal(req.Job, m.job) {
		return nil, incompatible.Errorf("its index, tables or job size differ from what server 0 expects")
	}
	if m.leaving.Err() != nil {
		return nil, errLeaving
	}
	m.closeSession()
	m.gate.Lock()
	defer m.gate.Unlock()

	s := newSession(m.life, req.Session, m.opts)
	s.barrier = newBarrier(s, func() error {
		return m.withTables(s, func(all tables) error {
			all.step()
			applied := s.heldBytes.Swap(0)
			if applied > 0 {
				m.changes.Add(1) // a save since the pushes does not hold them
			}
			return nil
		})
	})
	var err error
	s.saver, err = checkpoint.Open(ctx, m.root, m.rankOptions(m.opts.Checkpoints, s.id))
	if err != nil {
		s.cancel()
		return nil, err
	}
	context.AfterFunc(s.training, func() { m.noteInterruption(s) })
	overtaken := m.session.Swap(s)
	if overtaken != nil {
		overtaken.close()
	}
	return &wire.Checkpoint{Number: m.heldNumber(ctx)}, nil
}

func (m *member) noteInterruption(s *session) {
	s.mu.Lock()
	s.interruptedAt = time.Now()
	s.mu.Unlock()
	if cause := context.Cause(s.training); !errors.Is(cause, context.Canceled) {
		m.interruptions.Add(1)
		m.opts.Logger.Warn("interrupted", "reason", cause)
	}
}

func (m *member) rankOptions(opts checkpoint.Options, launch string) checkpoint.Options {
	opts.Ranks = checkpoint.Ranks{Rank: m.opts.Index, WorldSize: len(m.opts.Servers), Launch: launch, Timeout: m.opts.Timeout}
	return opts
}

func (m *member) closeSession() {
	s := m.session.Swap(nil)
	if s == nil {
		return
	}
	s.cancel() // first, to end a load that holds the gate
	m.gate.Lock()
	defer m.gate.Unlock()
	s.close()
}
