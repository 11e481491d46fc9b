package writer

import (
	"encoding/json"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/metrics"
	"github.com/ckpt/ckpt/internal/host/wire"
)

// A monitor passes a job's events on, until the job is released.
type monitor struct {
	job       *Job
	observers []func(checkpoint.Event)
}

// newMonitor takes the trainer's pipe for events, or nil.
func (j *Job) newMonitor(events *os.File) *monitor {
	m := &monitor{job: j}
	if events != nil {
		pipe := newEventPipe(events, j.trainer.Logger)
		j.closers = append(j.closers, pipe.close)
		m.observers = append(m.observers, pipe.send)
	}
	return m
}

func (m *monitor) serveMetrics(listen string) (address string, err error) {
	server, err := metrics.Serve(listen)
	if err != nil {
		return "", err
	}
	m.job.closers = append(m.job.closers, server.Close)
	m.observers = append(m.observers, server.Observe)
	return server.Address, nil
}

func (m *monitor) observe(event checkpoint.Event) {
	for _, observer := range m.observers {
		observer(event)
	}
}

// An eventPipe carries events to the trainer as lines of JSON. The socket would not
// do, since the trainer reads that only during a call.
type eventPipe struct {
	queue            chan checkpoint.Event
	closing, written chan struct{}
	warnOfDrops      func()
}

func newEventPipe(file *os.File, logger *slog.Logger) *eventPipe {
	p := &eventPipe{queue: make(chan checkpoint.Event, 1024), closing: make(chan struct{}), written: make(chan struct{})}
	p.warnOfDrops = sync.OnceFunc(func() { logger.Warn("the events callback is too slow, so events are being dropped") })
	go p.write(file)
	return p
}

// send drops the event if the trainer is far behind, so that no callback holds up a save.
func (p *eventPipe) send(event checkpoint.Event) {
	select {
	case p.queue <- event:
	default:
		p.warnOfDrops()
	}
}

// write overlooks failed writes: a trainer that has gone needs no events.
func (p *eventPipe) write(file *os.File) {
	defer close(p.written)
	defer file.Close()
	encoder := json.NewEncoder(file)
	for {
		select {
		case event := <-p.queue:
			_ = encoder.Encode(newEvent(event))
		case <-p.closing:
			for len(p.queue) > 0 {
				_ = encoder.Encode(newEvent(<-p.queue))
			}
			return
		}
	}
}

// close does not wait long for a trainer that has stopped reading.
func (p *eventPipe) close() error {
	close(p.closing)
	select {
	case <-p.written:
	case <-time.After(10 * time.Second):
	}
	return nil
}

func newEvent(e checkpoint.Event) wire.Event {
	return wire.Event{
		Kind: string(e.Kind), Number: e.Number, Step: e.Step, Seconds: e.Duration.Seconds(), StallSeconds: e.Stall.Seconds(),
		Bytes: e.Bytes, StoredBytes: e.StoredBytes, Deleted: e.Deleted, Failure: wire.NewFailure(e.Err),
	}
}
