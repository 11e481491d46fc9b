package agent

import (
	"encoding/json"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/metrics"
)

// startMonitoring returns what the Saver is to call with its events, and the address
// of the metrics if they are served.
func (a *agent) startMonitoring(w writerOptions) (observe func(checkpoint.Event), address string, err error) {
	var observers []func(checkpoint.Event)
	if w.EventPipe != 0 {
		pipe := newEventPipe(os.NewFile(w.EventPipe, "events"), a.trainerLogger())
		a.closers = append(a.closers, pipe.close)
		observers = append(observers, pipe.send)
	}
	if w.MetricsListen != "" {
		server, err := metrics.Serve(w.MetricsListen)
		if err != nil {
			return nil, "", err
		}
		a.closers = append(a.closers, server.Close)
		observers, address = append(observers, server.Observe), server.Address
	}
	return func(event checkpoint.Event) {
		if a.isLeaving.Load() {
			return
		}
		for _, observer := range observers {
			observer(event)
		}
	}, address, nil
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
			_ = encoder.Encode(newEventMessage(event))
		case <-p.closing:
			for len(p.queue) > 0 {
				_ = encoder.Encode(newEventMessage(<-p.queue))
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
