package server

import (
	"context"
	"net/http"
	"time"

	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/ckpt/ckpt/internal/wait"
)

// jobService is the name of the health check that fails while the job is stuck. The
// server's own stays healthy: a probe that restarted it would lose its unsaved changes.
const jobService = "job"

// watchJob keeps that check up to date, and logs its changes, until ctx is done.
func (s *Server) watchJob(ctx context.Context) {
	interval := max(10*time.Millisecond, min(s.opts.StuckAfter/4, time.Second))
	wasStuck := false
	for wait.Sleep(ctx, interval) == nil {
		problem := s.member.progress().Problem
		switch {
		case problem != "" && !wasStuck:
			s.opts.Logger.Warn("the job is stuck", "problem", problem)
			s.health.SetServingStatus(jobService, grpc_health_v1.HealthCheckResponse_NOT_SERVING)
		case problem == "" && wasStuck:
			s.opts.Logger.Info("the job is no longer stuck")
			s.health.SetServingStatus(jobService, grpc_health_v1.HealthCheckResponse_SERVING)
		}
		wasStuck = problem != ""
	}
}

// serveJobHealth is the same check over HTTP. It needs no token, and so gives no details.
func (s *Server) serveJobHealth(w http.ResponseWriter, _ *http.Request) {
	if s.member.progress().Problem != "" {
		http.Error(w, "stuck", http.StatusServiceUnavailable)
		return
	}
	_, _ = w.Write([]byte("ok\n"))
}
