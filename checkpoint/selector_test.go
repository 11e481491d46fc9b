package checkpoint_test

import (
	"errors"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
)

func TestSelectors(t *testing.T) {
	disk := memfs.NewDisk()
	mustOpen(t, disk, checkpoint.Options{}).mustSave(t, 10, 20, 30, 40, 50)
	require.NoError(t, errors.Join(score(t, disk, 1, 0.9), score(t, disk, 2, 0.2), score(t, disk, 3, math.NaN()), score(t, disk, 5, 0.1)))
	mustRollBack(t, disk, 3)
	mustOpen(t, disk, checkpoint.Options{}).mustSave(t, 40)
	selectNumber := func(text string) (int64, error) {
		selector, err := checkpoint.ParseSelector(text)
		if err != nil {
			return 0, err
		}
		return checkpoint.Store{FS: disk}.Select(t.Context(), selector)
	}

	for text, want := range map[string]int64{
		"5": 5, "ckpt-00000002/": 2, "latest": checkpoint.Newest, " Latest ": checkpoint.Newest,
		"step=20": 2, "STEP = 40": 7, "best=loss:min": 2, "best=loss:MAX": 1,
	} {
		got, err := selectNumber(text)
		require.NoError(t, err, text)
		require.Equal(t, want, got, text)
	}
	for text, want := range map[string]string{
		"0": "start at 1", "": "is not a checkpoint number", "step=1e3": "does not name a step", "best=loss": "does not say what is best",
		"step=50": "is abandoned", "step=11": "of step 11", "best=Loss:min": `metric "Loss"`,
	} {
		_, err := selectNumber(text)
		require.ErrorContains(t, err, want, text)
	}
}

func FuzzParseSelector(f *testing.F) {
	for _, text := range []string{"7", "latest", "step=5", "best=a:b:min"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		selector, err := checkpoint.ParseSelector(text)
		if err == nil && selector == (checkpoint.Selector{}) {
			require.Equal(t, "latest", strings.ToLower(strings.TrimSpace(text)), "nothing else may pick the newest")
		}
	})
}
