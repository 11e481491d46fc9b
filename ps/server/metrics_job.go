package server

import (
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// jobMetrics show whether the job is moving, and who holds it up.
type jobMetrics struct {
	member                              *member
	state, stuck, waited, interruptions *prometheus.Desc
	step, silent, awaited               *prometheus.Desc
}

func newJobMetrics(member *member) *jobMetrics {
	trainer := []string{"trainer"}
	return &jobMetrics{
		member:        member,
		state:         prometheus.NewDesc("ckpt_ps_state", "1 for the state that this server is in.", []string{"state"}, nil),
		stuck:         prometheus.NewDesc("ckpt_ps_stuck", "1 while the job is stuck.", nil, nil),
		waited:        prometheus.NewDesc("ckpt_ps_wait_seconds", "How long a barrier or a load has been waiting for trainers.", nil, nil),
		interruptions: prometheus.NewDesc("ckpt_ps_interruptions_total", "Sessions that were interrupted.", nil, nil),
		step:          prometheus.NewDesc("ckpt_ps_trainer_step", "The last step that a trainer gave.", trainer, nil),
		silent:        prometheus.NewDesc("ckpt_ps_trainer_silent_seconds", "Time since a trainer's last change, barrier or message.", trainer, nil),
		awaited:       prometheus.NewDesc("ckpt_ps_trainer_awaited", "1 while a barrier or a load is waiting for a trainer.", trainer, nil),
	}
}

func (m *jobMetrics) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{m.state, m.stuck, m.waited, m.interruptions, m.step, m.silent, m.awaited} {
		out <- desc
	}
}

func (m *jobMetrics) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	oneIf := map[bool]float64{true: 1}
	status := m.member.progress()
	gauge(m.state, 1, status.State)
	gauge(m.stuck, oneIf[status.Problem != ""])
	gauge(m.waited, time.Duration(status.WaitedNanos).Seconds())
	out <- prometheus.MustNewConstMetric(m.interruptions, prometheus.CounterValue, float64(m.member.interruptions.Load()))
	if m.member.leader == nil {
		return
	}
	for rank := range m.member.opts.Trainers {
		_, awaited := slices.BinarySearch(status.WaitingFor, uint32(rank))
		gauge(m.awaited, oneIf[awaited], strconv.Itoa(rank))
	}
	for rank, trainer := range status.Trainers {
		given, _ := decodeStatus(trainer.Status) // it was checked on arrival
		gauge(m.step, float64(given.Step), strconv.Itoa(rank))
		gauge(m.silent, time.Duration(trainer.SilentNanos).Seconds(), strconv.Itoa(rank))
	}
}
