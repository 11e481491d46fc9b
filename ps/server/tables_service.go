package server

import (
	"context"
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// tablesService answers trainers. The tables check lengths and values themselves,
// before they change anything.
type tablesService struct {
	wire.UnsafeTablesServer
	member *member
}

// A batch is a TableRequest with its bytes viewed as keys and floats.
type batch struct {
	trainer         int
	keys            []uint64
	values, fetched []float32
}

// withTable decodes req and runs fn on its table, while the session lasts.
func withTable[T table](m *member, req *wire.TableRequest, fn func(*session, T, batch) error) error {
	b := batch{trainer: int(req.GetCall().GetTrainer())}
	var err error
	b.keys, err = wire.Words[uint64](req.Keys)
	if err != nil {
		return err
	}
	b.values, err = wire.Words[float32](req.Values)
	if err != nil {
		return err
	}
	b.fetched, err = wire.Words[float32](req.Fetched)
	if err != nil {
		return err
	}
	s, err := m.sessionOf(req.Call)
	if err != nil {
		return err
	}
	return m.withTables(s, func(all tables) error {
		t, err := findTable[T](all, req.Table)
		if err != nil {
			return err
		}
		return refuseFor(req.Table, fn(s, t, b))
	})
}

// refuseFor is wire.Refuse for the error of a table, which does not know its own name.
func refuseFor(table string, err error) error {
	if err == nil {
		return nil
	}
	return wire.Refuse(fmt.Errorf("table %.100q: %w", table, err))
}

// changeTable runs fn once, however often req arrives.
func changeTable[T table](ctx context.Context, m *member, req *wire.TableRequest, fn func(*session, T, batch, *wire.Result) error) (*wire.Result, error) {
	return m.runOnce(ctx, req.Call, func(*session) (*wire.Result, error) { return applyChange(m, req, fn) })
}

// trainTable is changeTable for what only the trainer of that rank may do.
func trainTable[T table](ctx context.Context, m *member, req *wire.TableRequest, fn func(*session, T, batch, *wire.Result) error) (*wire.Result, error) {
	return m.runOnce(ctx, req.Call, func(s *session) (*wire.Result, error) {
		if err := s.err(); err != nil {
			return nil, err
		}
		if err := s.barrier.admit(req.Call, isSync(m.currentTables()[req.Table])); err != nil {
			return nil, err
		}
		return applyChange(m, req, fn)
	})
}

func applyChange[T table](m *member, req *wire.TableRequest, fn func(*session, T, batch, *wire.Result) error) (*wire.Result, error) {
	result := &wire.Result{}
	return result, withTable(m, req, func(s *session, t T, b batch) error {
		err := fn(s, t, b, result)
		if err == nil {
			m.changes.Add(1)
		}
		return err
	})
}

func (t tablesService) Stats(context.Context, *wire.Empty) (*wire.StatsReply, error) {
	return &wire.StatsReply{Tables: t.member.currentTables().stats()}, nil
}

func (t tablesService) PullDense(_ context.Context, req *wire.TableRequest) (reply *wire.Values, err error) {
	err = withTable(t.member, req, func(_ *session, dense *ps.DenseTable, _ batch) error {
		reply, err = t.member.opts.replyWithValues(dense.Len(), dense.Pull)
		return err
	})
	return reply, err
}

func (t tablesService) PullSparse(_ context.Context, req *wire.TableRequest) (reply *wire.Values, err error) {
	err = withTable(t.member, req, func(_ *session, sparse *ps.SparseTable, b batch) error {
		reply, err = t.member.opts.replyWithValues(len(b.keys)*sparse.Layout().PullWidth, func(values []float32) error { return sparse.Pull(b.keys, values) })
		return err
	})
	return reply, err
}

func (t tablesService) Fetch(_ context.Context, req *wire.TableRequest) (reply *wire.Values, err error) {
	err = withTable(t.member, req, func(_ *session, sparse *ps.SparseTable, b batch) error {
		reply, err = t.member.opts.replyWithValues(len(b.keys)*sparse.Layout().RowWidth, func(rows []float32) error { return sparse.Fetch(b.keys, rows) })
		if err == nil {
			t.member.changes.Add(1)
		}
		return err
	})
	return reply, err
}

func (t tablesService) Peek(_ context.Context, req *wire.TableRequest) (reply *wire.Values, err error) {
	err = withTable(t.member, req, func(_ *session, sparse *ps.SparseTable, b batch) error {
		reply, err = t.member.opts.replyWithValues(len(b.keys)*sparse.Layout().RowWidth, func(rows []float32) error { return sparse.Peek(b.keys, rows) })
		return err
	})
	return reply, err
}

func (t tablesService) Prefetch(_ context.Context, req *wire.TableRequest) (*wire.Values, error) {
	return &wire.Values{}, withTable(t.member, req, func(_ *session, sparse *ps.SparseTable, b batch) error { return sparse.Prefetch(b.keys) })
}

// replyWithValues has fill produce a reply of n floats.
func (o Options) replyWithValues(n int, fill func([]float32) error) (*wire.Values, error) {
	if limit := o.MaxMessageBytes; 4*n > limit {
		return nil, fmt.Errorf("a reply of %d bytes exceeds the message limit of %d", 4*n, limit)
	}
	reply, values := wire.NewValues(n)
	return reply, fill(values)
}

func (t tablesService) PushDense(ctx context.Context, req *wire.TableRequest) (*wire.Result, error) {
	return trainTable(ctx, t.member, req, func(s *session, dense *ps.DenseTable, b batch, _ *wire.Result) error {
		return s.pushWithinLimit(dense, len(req.Values), func() error { return dense.Push(b.trainer, b.values) })
	})
}

func (t tablesService) SetDense(ctx context.Context, req *wire.TableRequest) (*wire.Result, error) {
	return changeTable(ctx, t.member, req, func(_ *session, dense *ps.DenseTable, b batch, _ *wire.Result) error {
		return dense.Set(b.values)
	})
}

func (t tablesService) SetRateScale(ctx context.Context, req *wire.TableRequest) (*wire.Result, error) {
	return changeTable(ctx, t.member, req, func(_ *session, dense *ps.DenseTable, b batch, _ *wire.Result) error {
		if len(b.values) != 1 {
			return fmt.Errorf("%d values for one scale", len(b.values))
		}
		return dense.SetRateScale(b.values[0])
	})
}

func (t tablesService) PushSparse(ctx context.Context, req *wire.TableRequest) (*wire.Result, error) {
	return trainTable(ctx, t.member, req, func(s *session, sparse *ps.SparseTable, b batch, _ *wire.Result) error {
		return s.pushWithinLimit(sparse, len(req.Keys)+len(req.Values), func() error { return sparse.Push(b.trainer, b.keys, b.values) })
	})
}

func (t tablesService) SetSparse(ctx context.Context, req *wire.TableRequest) (*wire.Result, error) {
	return changeTable(ctx, t.member, req, func(_ *session, sparse *ps.SparseTable, b batch, _ *wire.Result) error {
		return sparse.Set(b.keys, b.values)
	})
}

func (t tablesService) WriteBack(ctx context.Context, req *wire.TableRequest) (*wire.Result, error) {
	return trainTable(ctx, t.member, req, func(_ *session, sparse *ps.SparseTable, b batch, _ *wire.Result) error {
		return sparse.WriteBack(b.keys, b.fetched, b.values)
	})
}

func (t tablesService) PullGeo(ctx context.Context, req *wire.TableRequest) (*wire.Result, error) {
	return changeTable(ctx, t.member, req, func(_ *session, sparse *ps.SparseTable, b batch, result *wire.Result) error {
		keys, values, err := sparse.PullGeo(b.trainer)
		result.Keys, result.Values = mem.Bytes(keys), mem.Bytes(values)
		return err
	})
}

func (t tablesService) SetDay(ctx context.Context, req *wire.TableRequest) (*wire.Result, error) {
	return changeTable(ctx, t.member, req, func(_ *session, sparse *ps.SparseTable, _ batch, _ *wire.Result) error {
		return sparse.TrySetDay(int(req.Days))
	})
}

func (t tablesService) Age(ctx context.Context, req *wire.TableRequest) (*wire.Result, error) {
	return changeTable(ctx, t.member, req, func(_ *session, sparse *ps.SparseTable, _ batch, _ *wire.Result) error {
		if req.Days < 0 {
			return fmt.Errorf("cannot age rows by %d days", req.Days)
		}
		return sparse.TryAge(int(req.Days))
	})
}

func (t tablesService) Shrink(ctx context.Context, req *wire.TableRequest) (*wire.Result, error) {
	return changeTable(ctx, t.member, req, func(_ *session, sparse *ps.SparseTable, _ batch, result *wire.Result) (err error) {
		result.Number, err = sparse.TryShrink()
		return err
	})
}

func (t tablesService) Clear(ctx context.Context, req *wire.TableRequest) (*wire.Result, error) {
	return changeTable(ctx, t.member, req, func(_ *session, either table, _ batch, _ *wire.Result) error {
		either.Clear()
		return nil
	})
}

func (t tablesService) Barrier(ctx context.Context, req *wire.BarrierRequest) (*wire.Result, error) {
	return t.member.runOnce(ctx, req.Call, func(s *session) (*wire.Result, error) {
		a, err := s.arrivalOf(req)
		if err != nil {
			return nil, err
		}
		round, err := s.barrier.awaitRound(req.Call, a)
		return &wire.Result{Number: round, StateWanted: s.barrier.isHeld()}, err
	})
}

func (t tablesService) Report(ctx context.Context, req *wire.BarrierRequest) (*wire.Result, error) {
	return t.member.runOnce(ctx, req.Call, func(s *session) (*wire.Result, error) {
		if s.anySync || req.Finish {
			return nil, wire.Refuse(errors.New("only a barrier can finish a trainer, or end a step of a sync table"))
		}
		a, err := s.arrivalOf(req)
		if err != nil {
			return nil, err
		}
		if err := s.barrier.report(req.Call, a); err != nil {
			return nil, err
		}
		return &wire.Result{}, s.err()
	})
}

func (t tablesService) Send(ctx context.Context, req *wire.Message) (*wire.Result, error) {
	return t.member.runOnce(ctx, req.Call, func(s *session) (*wire.Result, error) {
		return &wire.Result{}, s.send(mailRoute{from: req.Call.Trainer, to: req.Peer}, req.Data)
	})
}

func (t tablesService) Receive(ctx context.Context, req *wire.Message) (*wire.Result, error) {
	return t.member.runOnce(ctx, req.Call, func(s *session) (*wire.Result, error) {
		data, err := s.receive(mailRoute{from: req.Peer, to: req.Call.Trainer})
		return &wire.Result{Values: data}, err
	})
}
