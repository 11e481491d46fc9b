// Package prom turns the events of package checkpoint into Prometheus metrics.
//
//	metrics := prom.NewCollector()
//	prometheus.MustRegister(metrics)
//	saver, err := checkpoint.Open(ctx, root, checkpoint.Options{Events: metrics.Observe})
package prom

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/ckpt/ckpt/checkpoint"
)

// A Collector is a [prometheus.Collector] of the events that it observes. Its metrics
// start with ckpt_, and all but the stall have the event's kind as the label "event".
//
// With ranks, the sizes are those of the whole checkpoint, except for a save to the cache.
// Only rank 0 prunes.
type Collector struct {
	events, failures, bytes, storedBytes *prometheus.CounterVec
	duration                             *prometheus.HistogramVec
	stall                                prometheus.Histogram
	lastTime, lastStep                   *prometheus.GaugeVec
}

// NewCollector returns a Collector whose counters are all there, at zero, so that a
// rate over them notices the first failure.
func NewCollector() *Collector {
	byKind := []string{"event"}
	counter := func(name, help string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Namespace: "ckpt", Name: name, Help: help}, byKind)
	}
	gauge := func(name, help string) *prometheus.GaugeVec {
		return prometheus.NewGaugeVec(prometheus.GaugeOpts{Namespace: "ckpt", Name: name, Help: help}, byKind)
	}
	histogram := func(name, help string) prometheus.HistogramOpts {
		return prometheus.HistogramOpts{Namespace: "ckpt", Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.01, 3, 12)}
	}
	c := &Collector{
		events:      counter("events_total", "Events, failed ones included."),
		failures:    counter("failures_total", "Events that report an error, as every retry and fallback does."),
		bytes:       counter("bytes_total", "Bytes of the checkpoints saved, uploaded or loaded, before compression and reuse."),
		storedBytes: counter("stored_bytes_total", "Room that those checkpoints take in the store, or that prunes have freed."),
		duration:    prometheus.NewHistogramVec(histogram("duration_seconds", "How long the events that succeeded took."), byKind),
		stall:       prometheus.NewHistogram(histogram("stall_seconds", "How long saves held up training.")),
		lastTime:    gauge("last_success_timestamp_seconds", "When such an event last succeeded."),
		lastStep:    gauge("last_step", "The training step of the last such event that succeeded."),
	}
	for _, kind := range []checkpoint.EventKind{
		checkpoint.EventSave, checkpoint.EventUpload, checkpoint.EventLoad, checkpoint.EventFallback,
		checkpoint.EventRetry, checkpoint.EventPrune, checkpoint.EventRollback, checkpoint.EventUnhealthy, checkpoint.EventMemory, checkpoint.EventSkip,
	} {
		c.events.WithLabelValues(string(kind))
		c.failures.WithLabelValues(string(kind))
	}
	return c
}

// Observe counts an event. Pass it as the Events of a Saver or a Store.
func (c *Collector) Observe(event checkpoint.Event) {
	kind := string(event.Kind)
	c.events.WithLabelValues(kind).Inc()
	if event.Kind == checkpoint.EventSave {
		c.stall.Observe(event.Stall.Seconds())
	}
	if event.Err != nil {
		c.failures.WithLabelValues(kind).Inc()
		return
	}
	c.duration.WithLabelValues(kind).Observe(event.Duration.Seconds())
	c.lastTime.WithLabelValues(kind).SetToCurrentTime()
	c.storedBytes.WithLabelValues(kind).Add(float64(event.StoredBytes))
	if event.Kind != checkpoint.EventPrune {
		c.bytes.WithLabelValues(kind).Add(float64(event.Bytes))
		c.lastStep.WithLabelValues(kind).Set(float64(event.Step))
	}
}

func (c *Collector) parts() []prometheus.Collector {
	return []prometheus.Collector{c.events, c.failures, c.bytes, c.storedBytes, c.duration, c.stall, c.lastTime, c.lastStep}
}

// Describe implements [prometheus.Collector].
func (c *Collector) Describe(descriptions chan<- *prometheus.Desc) {
	for _, part := range c.parts() {
		part.Describe(descriptions)
	}
}

// Collect implements [prometheus.Collector].
func (c *Collector) Collect(metrics chan<- prometheus.Metric) {
	for _, part := range c.parts() {
		part.Collect(metrics)
	}
}
