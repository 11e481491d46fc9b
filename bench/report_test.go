//go:build linux

package main

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyTheTablesOfThePageAreReplaced(t *testing.T) {
	page, err := os.ReadFile("../docs/reference/performance.md")
	require.NoError(t, err)

	h := &heat{title: "One tensor", samples: map[string][]sample{}}
	h.add(ours, sample{save: 1.5, loadMemory: 7})
	h.add(oursPython, sample{save: 2})
	h.add(raw, sample{save: 1.5})
	rewritten, err := rewritePage(string(page), tables([]*heat{h}, 1), pythonRatios(h, h, 1))
	require.NoError(t, err)
	require.Contains(t, rewritten, "| 2.000 s | raw O_DIRECT, memcpy | 1.500 s | 0.75× the speed |\n")
	require.Contains(t, rewritten, "| ckpt, in place | 1.500 | | | | | 7 |\n")
	require.NotContains(t, rewritten, "### 1 GiB")
	require.Contains(t, rewritten, "## Remote stores")

	again, err := rewritePage(rewritten, "", pythonRatios(h, h, 1))
	require.NoError(t, err)
	require.Equal(t, rewritten, again)

	_, err = rewritePage("no markers", "", "")
	require.Error(t, err)
}
