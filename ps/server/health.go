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
func (e *endpoint) watchJob(ctx context.Context, findProblem func() string) {
	interval := max(10*time.Millisecond, min(e.opts.StuckAfter/4, time.Second))
	wasStuck := false
	for wait.Sleep(ctx, interval) == nil {
		problem := findProblem()
		switch {
		case problem != "" && !wasStuck:
			e.opts.Logger.Warn("the job is stuck", "problem", problem)
			e.health.SetServingStatus(jobService, grpc_health_v1.HealthCheckResponse_NOT_SERVING)
		case problem == "" && wasStuck:
			e.opts.Logger.Info("the job is no longer stuck")
			e.health.SetServingStatus(jobService, grpc_health_v1.HealthCheckResponse_SERVING)
		}
		wasStuck = problem != ""
	}
}

// jobHealthHandler is the same check over HTTP. It needs no token, and so gives no details.
func jobHealthHandler(findProblem func() string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if findProblem() != "" {
			http.Error(w, "stuck", http.StatusServiceUnavailable)
			return
		}
		_, _ = w.Write([]byte("ok\n"))
	}
}
