package server

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

// tableMetrics are those that servers and replicas have in common.
type tableMetrics struct {
	status                   func() *wire.ServerStatus
	rows, bytes, refused     *prometheus.Desc
	number, savedAt, unsaved *prometheus.Desc
}

func newTableMetrics(status func() *wire.ServerStatus) *tableMetrics {
	return &tableMetrics{
		status:  status,
		rows:    prometheus.NewDesc("ckpt_ps_table_rows", "Rows or weights on this server.", []string{"table"}, nil),
		bytes:   prometheus.NewDesc("ckpt_ps_table_bytes", "Memory of a table on this server.", []string{"table"}, nil),
		refused: prometheus.NewDesc("ckpt_ps_table_refused_total", "Calls that a table had no room for.", []string{"table"}, nil),
		number:  prometheus.NewDesc("ckpt_ps_checkpoint_number", "The checkpoint last saved or loaded, or 0.", nil, nil),
		savedAt: prometheus.NewDesc("ckpt_ps_checkpoint_timestamp_seconds", "When that checkpoint was made, or 0.", nil, nil),
		unsaved: prometheus.NewDesc("ckpt_ps_unsaved_changes", "Calls that changed a table since that checkpoint.", nil, nil),
	}
}

func (m *tableMetrics) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{m.rows, m.bytes, m.refused, m.number, m.savedAt, m.unsaved} {
		out <- desc
	}
}

func (m *tableMetrics) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value int64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	status := m.status()
	for name, stats := range status.Tables {
		gauge(m.rows, stats.Rows, name)
		gauge(m.bytes, stats.Bytes, name)
		out <- prometheus.MustNewConstMetric(m.refused, prometheus.CounterValue, float64(stats.Refused), name)
	}
	gauge(m.number, status.Checkpoint.GetNumber())
	gauge(m.savedAt, status.CheckpointUnixNanos/int64(time.Second))
	gauge(m.unsaved, status.UnsavedChanges)
}
