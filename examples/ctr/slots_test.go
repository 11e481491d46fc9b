package main

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/examples/internal/criteo"
)

// writeSlots makes ten passes of five steps, and a test set.
func writeSlots(t *testing.T) (dir string) {
	dir = t.TempDir()
	for pass, examples := range slices.Collect(slices.Chunk(criteo.Generate(11*5*batchSize), 5*batchSize)) {
		var text []byte
		for _, e := range examples {
			text = fmt.Appendf(text, "click:%v", e.Click)
			for _, count := range e.Counts {
				text = fmt.Appendf(text, " dense_feature:%v", count)
			}
			for slot, key := range e.Keys {
				text = fmt.Appendf(text, " %d:%d", slot+1, key)
			}
			text = append(text, '\n')
		}
		require.NoError(t, os.WriteFile(filepath.Join(dir, fmt.Sprintf("part-%02d", pass)), text, 0o666))
	}
	return dir
}

func TestATenthOfTheMemoryAndKillsKeepTheDigest(t *testing.T) {
	slots := writeSlots(t)
	for name, flags := range map[string][]string{
		"rows":        small,
		"slots":       {"-slots", slots, "-hidden=8", "-trainers=2"},
		"slots cache": {"-slots", slots, "-hidden=8", "-cache=host", "-trainers=2"},
	} {
		t.Run(name, func(t *testing.T) {
			want := unbroken(t, flags...)
			require.EqualValues(t, smallSteps, want.Step)
			// The tables have over 6,000 rows of 80 bytes.
			random, root, scratch := rand.New(rand.NewPCG(1, 0)), t.TempDir(), t.TempDir()
			args := slices.Concat(flags, []string{"-root", root, "-memory=48KB", "-disk", scratch})
			for range 3 {
				p := start(t, nil, args...)
				awaitMoment(t, root, random, true)
				p.signal(os.Kill)
			}
			got := start(t, nil, args...).result(t)
			require.Positive(t, got.ResumedFrom)
			require.Equal(t, want.Digest, got.Digest)
			left, err := os.ReadDir(scratch)
			require.NoError(t, err)
			require.Empty(t, left)
		})
	}
}
