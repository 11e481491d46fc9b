package agent

import (
	"context"
	"sync"

	"github.com/ckpt/ckpt/checkpoint"
)

// A stateTalk is the Python trainer's own state, as parts for client.Track. The client
// captures and restores them within its calls, and each time the trainer gets the word.
type stateTalk struct {
	*conversation
	captured func() (map[string]checkpoint.Snapshotter, error)
}

// begin makes r the request that a phase answers. end makes r's reply answer the last one.
func (t *stateTalk) begin(a *agent, r *request) (end func()) {
	t.conversation = &conversation{agent: a, last: r}
	t.captured = sync.OnceValues(t.capture)
	return func() { r.ID = t.last.ID }
}

func (t *stateTalk) parts(stateful bool) []checkpoint.Part {
	if !stateful {
		return nil
	}
	return []checkpoint.Part{{Name: valuesPart, State: statePart{t, valuesPart}}, {Name: tensorsPart, State: statePart{t, tensorsPart}}}
}

// capture has the trainer copy its state into the memory.
func (t *stateTalk) capture() (map[string]checkpoint.Snapshotter, error) {
	t.link.reply(t.last, reply{Phase: phaseCapture}, nil)
	for r := range t.link.requests {
		t.last = r
		if err := r.failed(); err != nil {
			return nil, err
		}
		switch r.Op {
		case opMemory:
			result, err := t.lendMemory(context.Background(), r.Size)
			t.link.reply(r, result, err)
		case opNext:
			scope, err := r.Blocks.scope(t.memory.data)
			return map[string]checkpoint.Snapshotter{valuesPart: values(r.body), tensorsPart: scope}, err
		default:
			return nil, usagef("%q came while the state was being captured", r.Op)
		}
	}
	return nil, errTrainerGone
}

type statePart struct {
	talk *stateTalk
	name string
}

func (p statePart) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	captured, err := p.talk.captured()
	if err != nil {
		return nil, err
	}
	return captured[p.name].Capture(ctx, req)
}

func (p statePart) Restore(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	if p.name == valuesPart {
		return p.talk.noteValues(ctx, src)
	}
	return p.talk.stage(ctx, src)
}
