package scan

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/health"
)

func TestOnlyWhatIsNamedLikeWeightsCanDoomAnOldState(t *testing.T) {
	for name, want := range map[string]health.Role{
		"model.0.weight":            health.Model,
		"state_dict.head.bias":      health.Model,
		"optimizer.state.0.exp_avg": health.Model,
		"model.bin_edges":           health.Other,
		"model.norm.running_var":    health.Other,
		"history":                   health.Other,
	} {
		require.Equal(t, want, roleInState(name), name)
	}
}
