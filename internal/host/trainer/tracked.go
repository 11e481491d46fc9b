package trainer

import (
	"context"
	"sync"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/wire"
)

// A TrackedState is the trainer's own state, for a parameter server's client. The client
// captures and restores its parts within other calls, and each time the trainer gets a phase.
type TrackedState struct {
	conversation
	captured func() (map[string]checkpoint.Snapshotter, error)
}

// TrackState returns a state on which Renew must be called first.
func (t *Trainer) TrackState() *TrackedState {
	return &TrackedState{conversation: conversation{trainer: t}}
}

// Renew makes the next capture ask the trainer again. Call it before each request.
func (s *TrackedState) Renew() { s.captured = sync.OnceValues(s.capture) }

// Parts returns what the client is to track.
func (s *TrackedState) Parts() []checkpoint.Part {
	return []checkpoint.Part{
		{Name: valuesPart, State: trackedPart{s.noteValues, s, valuesPart}},
		{Name: tensorsPart, State: trackedPart{s.stageTensors, s, tensorsPart}},
	}
}

func (s *TrackedState) noteValues(_ context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	s.candidate = &candidate{values: src}
	return &checkpoint.Staged{}, nil
}

func (s *TrackedState) stageTensors(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	s.candidate.tensors = src
	return s.stage(ctx)
}

// capture has the trainer copy its state into the buffer.
func (s *TrackedState) capture() (map[string]checkpoint.Snapshotter, error) {
	t := s.trainer
	t.Reply(wire.Phase{Name: wire.PhaseCapture}, nil)
	for r := t.Receive(nil); r != nil; r = t.Receive(nil) {
		switch args := r.Args.(type) {
		case *wire.Borrow:
			t.Reply(t.Buffer.Lend(context.Background(), args.Size))
		case *wire.EndPhase:
			if args.Failure != nil {
				return nil, args.Failure
			}
			scope, err := t.Buffer.Scope(args.Blocks)
			return map[string]checkpoint.Snapshotter{valuesPart: values(r.Body), tensorsPart: scope}, err
		default:
			return nil, r.Unexpected()
		}
	}
	return nil, wire.ErrGone
}

type trackedPart struct {
	restore func(context.Context, *checkpoint.Source) (*checkpoint.Staged, error)
	state   *TrackedState
	name    string
}

func (p trackedPart) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	captured, err := p.state.captured()
	if err != nil {
		return nil, err
	}
	return captured[p.name].Capture(ctx, req)
}

func (p trackedPart) Restore(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	return p.restore(ctx, src)
}
